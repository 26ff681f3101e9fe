"""Specs and configs of the dense and the quantized matrix products."""

from dataclasses import dataclass

from tir_kernels.specs.attention import RowsConfig
from tir_kernels.specs.kernel import BYTES, ROUNDING, Spec, TensorCoreConfig

BITS = (4, 8)
GROUP_SIZES = (32, 64, 128, 256, None)


@dataclass(frozen=True)
class GemmConfig(TensorCoreConfig):
    rows: int  # of the output, a thread block
    cols: int
    depth: int  # of K, a stage and slice
    warp_rows: int = 1  # warps down the tile
    warp_cols: int = 1  # warps across it
    slices: int = 1  # teams of those warps along K
    stages: int = 3
    through_registers: bool = False  # the two-stage main loop, in place of cp.async
    split: bool = False  # thread blocks share K, and write float32 parts for `SumParts`
    group: int = 8  # rows of tiles that are launched together, to share their operands in L2
    staged: bool = False  # each step is summed apart, then added
    cluster: int = 1  # if specialized: thread blocks, one below the other, that share their loads of B

    @property
    def threads(self) -> int:
        return 32 * self.warp_rows * self.warp_cols * self.slices

    def shared_bytes(self, spec: "Gemm | QuantizedMatmul") -> int:
        item, sums = BYTES[spec.dtype], self.slices * self.rows * self.cols * 4
        slots = self.stages * self.slices
        if isinstance(spec, Gemm):
            stage = (self.rows + self.cols) * self.depth * item
            if self.specialized:
                return self.specialized_bytes(self.threads // 32, slots * stage)
            sums = sums if self.slices > 1 or self.split else self.rows * self.cols * item
        else:
            spans = self.depth // min(spec.group_size or self.depth, self.depth)
            factors = spans * (BYTES[spec.scale_dtype] + spec.zero_points)
            stage = self.rows * self.depth * item + self.cols * self.depth * spec.bits // 8
            if self.specialized:
                sums = sums if self.slices > 1 else self.rows * self.cols * item
                small = [slots * max(spans * self.cols * size, 128) for size in (BYTES[spec.scale_dtype], 1)]
                return self.specialized_bytes(0, slots * stage, sums, *small[: 1 + spec.zero_points])
            stage += self.cols * factors
        return max(slots * stage + ROUNDING, sums)


@dataclass(frozen=True)
class Epilogue(Spec):
    """activation(alpha * product + beta * addend)."""

    addend: str | None = None  # "bias", one row for all, or "source", a matrix
    activation: str | None = None


@dataclass(frozen=True)
class Gemm(Epilogue):
    """A[M, K] times the transpose of B[N, K], in batches."""

    operator = "gemm"
    config_type = GemmConfig

    a_transposed: bool = False  # stored [K, M]
    b_transposed: bool = False  # stored [K, N]
    a_dtype: str | None = None  # as stored, where that is not `dtype`: it is cast as it loads
    b_dtype: str | None = None
    a_alignment: int = 16  # bytes that divide the address, the strides and the length of the stored rows
    b_alignment: int = 16
    tf32: bool = False  # float32 in one TF32 pass, not three


@dataclass(frozen=True)
class SumParts(Epilogue):
    """The end of a product whose K was split over thread blocks."""

    operator = "sum_parts"
    config_type = RowsConfig


@dataclass(frozen=True)
class Codes(Spec):
    bits: int = 4
    group_size: int | None = 128
    zero_points: bool = False
    scale_dtype: str = "float16"


@dataclass(frozen=True)
class QuantizedMatmul(Codes, Epilogue):
    operator = "quantized_matmul"
    config_type = GemmConfig


@dataclass(frozen=True)
class Dequantize(Codes):
    operator = "dequantize"
    config_type = RowsConfig
