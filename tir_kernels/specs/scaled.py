"""Specs of the products of 8-bit floats."""

from dataclasses import dataclass

from tir_kernels.specs.attention import RowsConfig
from tir_kernels.specs.cards import KIB
from tir_kernels.specs.formats import FP8, GROUP_SIZES
from tir_kernels.specs.kernel import BYTES, E4M3, FLOAT8, FLOATS, HALVES, LINE, ROUNDING, Spec, one_of
from tir_kernels.specs.products import Codes, Epilogue, GemmConfig, Product

BY_TENSOR, BY_ROW, BY_BLOCK = SCALINGS = ("tensor", "row", "block")
BLOCK = 128  # inputs that share a scale under BY_BLOCK, and outputs that do
WHOLE_STEP_GROUPS = tuple(size for size in GROUP_SIZES if size is None or size % BLOCK == 0)
RUN = 16  # inputs among which the layout of a packed FP8 weight changes the order
WIDENED = "float16"  # holds every value of both 8-bit floats


@dataclass(frozen=True)
class ScaledGemm(Product):
    """A[M, K] times the transpose of B[N, K], each times its float32 scales, plus a bias. `dtype` is the result's."""

    operator = "scaled_matmul"

    scaling: str = one_of(SCALINGS, BY_TENSOR)
    a_dtype: str = one_of((*FLOAT8, WIDENED), E4M3)
    b_dtype: str = one_of((*FLOAT8, WIDENED), E4M3)
    bias_dtype: str | None = one_of((*FLOATS, None), None)

    def check(self) -> None:
        if BYTES[self.a_dtype] != BYTES[self.b_dtype]:
            raise ValueError(f"a_dtype is {self.a_dtype} and b_dtype {self.b_dtype}; they must have the same width")

    def shared_bytes(self, config: GemmConfig) -> int:
        ring = config.stages * config.slices * (config.rows + config.cols) * config.depth * BYTES[self.a_dtype]
        if self.scaling == BY_BLOCK:  # a slot of each ring is whole lines
            scales = (4 * count + -4 * count % LINE for count in (config.rows, config.strips))
            ring += sum(size + -size % KIB for size in (config.stages * config.slices * each for each in scales))
        sums = config.slices * config.rows * config.cols * 4
        if config.specialized and config.swapped:
            return config.specialized_bytes(0, ring, sums)
        # Each strip of the tile loads a row of its columns' scales, and one of their biases.
        by_column = [config.cols // config.strips * 4] * (2 * config.strips)
        if config.specialized:
            return config.specialized_bytes(config.threads // 32, ring, *by_column)
        result = sums if config.slices > 1 else config.rows * config.cols * BYTES[self.dtype]
        return max(ring, result) + sum(by_column) + ROUNDING


@dataclass(frozen=True)
class Fp8Linear(Codes, Product, Epilogue):
    """As `QuantizedMatmul` with an FP8 weight, for an input that `RoundRows` has made FP8 too."""

    operator = "fp8_linear"

    bits: int = one_of((FP8.bits,), FP8.bits)
    group_size: int | None = one_of(WHOLE_STEP_GROUPS, BLOCK)
    format: str | None = one_of((FP8.name,), FP8.name)

    def shared_bytes(self, config: GemmConfig) -> int:
        operands = config.stages * (config.rows + config.cols) * config.depth
        scales = config.stages * config.cols * BYTES[self.scale_dtype]
        result, token_scales = config.rows * config.cols * BYTES[self.dtype], 4 * config.rows // config.strips
        return config.specialized_bytes(0, operands, scales, result, *[token_scales] * config.strips)


@dataclass(frozen=True)
class RoundRows(Spec):
    """Rounds a layer's input to E4M3, with a scale for each row."""

    operator = "round_rows"
    config_type = RowsConfig

    dtype: str = one_of(HALVES)
