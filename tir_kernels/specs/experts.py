"""Specs of the grouped products, and of the small kernels that make a layer of experts out of them."""

from dataclasses import dataclass

from tir_kernels.specs.attention import RowsConfig
from tir_kernels.specs.expression import expression_field
from tir_kernels.specs.kernel import FLOATS, LINE, Spec, one_of
from tir_kernels.specs.packing import TILE_OUTPUTS
from tir_kernels.specs.products import ACTIVATIONS, Codes, GemmConfig, Product

MOST_GROUPS = 2**16  # each has a tile's worth of rows to spare, and the rows' numbers have to fit 32 bits
INDICES = ("int32", "int64")
HALVES_PAIRED, INTERLEAVED = "halves", "interleaved"


@dataclass(frozen=True)
class Gating(Spec):
    """Makes one column of two, activation(gate) * up."""

    # Which columns go together: j and j + N / 2, or 2j and 2j + 1. With None there is no gate.
    pairing: str | None = one_of((HALVES_PAIRED, INTERLEAVED, None), None)
    activation: str | None = one_of((*ACTIVATIONS, None), None)
    formula: str | None = expression_field()  # in its place: a traced function of (gate, up)


@dataclass(frozen=True)
class Grouped(Gating, Product):
    """Each group of rows times the transpose of its own [N, K] weight, plus its own bias, and then the gate."""

    bias: bool = False
    gathered: bool = False  # a row is the input's row of its token, and is fetched from there
    # With this dtype of ids there are no offsets: each row is a group of its own, and its id names its weight.
    ids: str | None = one_of((*INDICES, None), None)

    @property
    def looks_rows_up(self) -> bool:
        return self.gathered and not self.ids


@dataclass(frozen=True)
class GroupedGemm(Grouped):
    operator = "grouped_gemm"

    b_transposed: bool = False  # stored [E, K, N]
    tf32: bool = False


@dataclass(frozen=True)
class GroupedQuantized(Codes, Grouped):
    operator = "grouped_quantized"
    accumulators = 2  # as for `QuantizedMatmul`

    def exchanges_sums(self, config: GemmConfig) -> bool:
        """A gate's sum and up's end in one thread only if its warp holds a whole tile of codes of each."""
        holds_both = self.pairing == HALVES_PAIRED and config.cols // config.warp_cols % (2 * TILE_OUTPUTS) == 0
        return super().exchanges_sums(config) or bool(self.pairing and not holds_both)

    def shared_bytes(self, config: GemmConfig) -> int:
        if not self.pairing:
            return self.product_bytes(config)
        # The gate's and up's scales and zero points are tiles of their own.
        more_factors = 2 * (config.stages * config.slices * LINE + 1024) if config.specialized else 0
        return self.product_bytes(config, results=config.cols // 2) + more_factors


@dataclass(frozen=True)
class GroupedOuter(Product):
    """For each group, the transpose of its rows of A times its rows of B: the gradient of grouped weights."""

    operator = "grouped_outer"

    gathered: str | None = one_of(("A", "B", None), None)
    tf32: bool = False


@dataclass(frozen=True)
class Route(Spec):
    """Sorts the tokens' choices by expert. It touches no floats, so its dtype is always float32."""

    operator = "route"
    config_type = RowsConfig

    ids: str = one_of(INDICES, "int64")


@dataclass(frozen=True)
class Combine(Spec):
    """Adds up each token's rows."""

    operator = "combine"
    config_type = RowsConfig

    ids: str = one_of(INDICES, "int64")
    weights: str | None = one_of((*FLOATS, None), None)
    sorted: bool = True  # or else the rows are in the order of the choices


@dataclass(frozen=True)
class Gate(Gating):
    """The gate alone, for when the values before it have to be kept."""

    operator = "gate"
    config_type = RowsConfig


@dataclass(frozen=True)
class GateBackward(Gating):
    """A formula here has three outputs: its value, and its derivatives by the gate and by up."""

    operator = "gate_backward"
    config_type = RowsConfig
