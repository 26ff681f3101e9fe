"""Specs and configs of the dense and the quantized matrix products."""

from dataclasses import dataclass
from typing import ClassVar

from tir_kernels.specs.attention import RowsConfig
from tir_kernels.specs.formats import BITS, GROUP_SIZES, NAMED, Format, format_of
from tir_kernels.specs.kernel import BYTES, FLOATS, HALVES, LINE, ROUNDING, Spec, TensorCoreConfig, one_of

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
ALIGNMENTS = (2, 4, 8, 16)


@dataclass(frozen=True)
class GemmConfig(TensorCoreConfig):
    rows: int  # of the output, a thread block
    cols: int
    depth: int  # of K, a stage and slice
    warp_rows: int = 1  # warps down the tile
    warp_cols: int = 1  # warps across it
    slices: int = 1  # teams of those warps along K (sliced-K)
    stages: int = 3
    through_registers: bool = False  # the two-stage main loop, in place of cp.async
    split: bool = False  # split-K: thread blocks share K, and write float32 parts for `SumParts`
    group: int = 8  # rows of tiles that are launched together, to share their operands in L2
    staged: bool = False  # each step is summed apart, then added
    cluster: int = 1  # if specialized: thread blocks, one below the other, that share their loads of B
    # For `ScaledGemm`. Strips of the tile's columns take turns at the tensor cores, so that a step's sums of only one
    # need registers beside the totals.
    strips: int = 1
    swapped: bool = False  # it computes B A^T, since wgmma's left operand has 64 rows and its right one as few as 8
    # Quantized products: each weight is scaled, and so rounded to 16 bits, before the tensor cores take it. Otherwise
    # each group's sums are scaled, which takes a second tile of accumulators.
    prescaled: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.warp_rows * self.warp_cols * self.slices

    def shared_bytes(self, spec: "Product") -> int:
        return spec.shared_bytes(self)


@dataclass(frozen=True)
class Product(Spec):
    """A kernel that is tiled as a matrix product is: one tile of A and `right_operands` tiles of B a step."""

    config_type = GemmConfig
    right_operands: ClassVar[int] = 1
    accumulators: ClassVar[int] = 1  # tiles of sums that it holds in registers

    def shared_bytes(self, config: GemmConfig) -> int:
        item, tile = BYTES[self.dtype], config.rows * config.cols
        ring = config.stages * config.slices * (config.rows + self.right_operands * config.cols) * config.depth * item
        if config.specialized:
            return config.specialized_bytes(config.threads // 32, ring)
        # The result takes the ring's memory once the main loop has ended.
        result = config.slices * tile * 4 if config.slices > 1 or config.split else tile * item
        return max(ring + ROUNDING, result)


@dataclass(frozen=True)
class Epilogue(Spec):
    """activation(alpha * product + beta * addend)."""

    addend: str | None = one_of(("bias", "source", None), None)  # one row for all, or a matrix
    activation: str | None = one_of((*ACTIVATIONS, None), None)


@dataclass(frozen=True)
class Gemm(Product, Epilogue):
    """A[M, K] times the transpose of B[N, K], in batches."""

    operator = "gemm"

    a_transposed: bool = False  # stored [K, M]
    b_transposed: bool = False  # stored [K, N]
    a_dtype: str | None = one_of((*FLOATS, None), None)  # as stored, where that is not `dtype`: it is cast as it loads
    b_dtype: str | None = one_of((*FLOATS, None), None)
    a_alignment: int = one_of(ALIGNMENTS, 16)  # bytes that divide the address, the strides and the stored rows' length
    b_alignment: int = one_of(ALIGNMENTS, 16)
    tf32: bool = False  # float32 in one TF32 pass, not three

    def check(self) -> None:
        for name, stored, alignment in (("a", self.a_dtype, self.a_alignment), ("b", self.b_dtype, self.b_alignment)):
            if alignment < BYTES[stored or self.dtype]:
                raise ValueError(f"{name}_alignment is {alignment}, which is less than one {stored or self.dtype}")


@dataclass(frozen=True)
class SumParts(Epilogue):
    """The end of a product whose K was split over thread blocks."""

    operator = "sum_parts"
    config_type = RowsConfig


@dataclass(frozen=True)
class Transpose(Spec):
    """Copies an operand that the tensor cores cannot read transposed. uint8 serves the 8-bit floats."""

    operator = "transpose"
    config_type = RowsConfig

    dtype: str = one_of(("float32", "uint8"))


@dataclass(frozen=True)
class Codes(Spec):
    dtype: str = one_of(HALVES)
    bits: int = one_of(BITS, 4)
    group_size: int | None = one_of(GROUP_SIZES, 128)
    zero_points: bool = False
    scale_dtype: str = one_of((*FLOATS, "uint8"), "float16")
    format: str | None = one_of((*NAMED, None), None)  # None: integers

    @property
    def weight_format(self) -> Format:
        return format_of(self.format, self.bits)

    def check(self) -> None:
        form = self.weight_format
        for name, value, accepted in (
            ("bits", self.bits, (form.bits,)),
            ("group_size", self.group_size, form.group_sizes),
            ("zero_points", self.zero_points, (False, form.allows_zero_points)),
            ("scale_dtype", self.scale_dtype, form.scale_dtypes),
        ):
            if value not in accepted:
                choices = " or ".join(map(str, dict.fromkeys(accepted)))
                raise ValueError(f"{name} is {value}, but for {form} weights it must be {choices}")

    @property
    def can_prescale(self) -> bool:
        """Whether the input's dtype holds every scale exactly."""
        return self.scale_dtype == self.dtype or (self.weight_format.exponent_scales and self.dtype == "bfloat16")

    def exchanges_sums(self, config: GemmConfig) -> bool:
        """Whether a product's float32 sums go through shared memory, so that any thread can finish any result."""
        return not config.specialized or config.slices > 1

    def product_bytes(self, config: GemmConfig, results: int | None = None) -> int:
        """The shared memory of a product with these codes, whose tile has `results` columns if not the config's."""
        item, tile, slots = BYTES[self.dtype], config.rows * config.cols, config.stages * config.slices
        groups = config.cols * config.depth // min(self.group_size or config.depth, config.depth)  # of a stage
        operands = config.rows * config.depth * item + config.cols * config.depth * self.bits // 8
        factors = [groups * BYTES[self.scale_dtype], groups] if self.zero_points else [groups * BYTES[self.scale_dtype]]
        sums = config.slices * tile * 4
        if config.specialized:  # TMA starts each of its tiles on a line
            result = sums if self.exchanges_sums(config) else config.rows * (results or config.cols) * item
            return config.specialized_bytes(0, slots * operands, result, *(slots * max(size, LINE) for size in factors))
        return max(slots * (operands + sum(factors)) + ROUNDING, sums)


@dataclass(frozen=True)
class QuantizedMatmul(Codes, Product, Epilogue):
    operator = "quantized_matmul"
    accumulators = 2  # a group's sums, which are scaled and added to the total

    def shared_bytes(self, config: GemmConfig) -> int:
        return self.product_bytes(config)


@dataclass(frozen=True)
class Dequantize(Codes):
    operator = "dequantize"
    config_type = RowsConfig

    stacked: bool = False  # all tensors have a leading axis of experts
