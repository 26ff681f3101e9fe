"""Specs and configs of attention and its helper kernels."""

from dataclasses import dataclass, field

from tir_kernels.specs.expression import READ, expression_field, parse
from tir_kernels.specs.kernel import BYTES, FLOATS, Config, Spec, TensorCoreConfig, one_of

HEAD_DIMS = (32, 64, 96, 128, 192, 256, 512, 576, 1024)  # a head dimension takes the kernel of the next of these
WIDEST_IN_ONE_WARP = 256  # columns of the output, for 16 rows, that a warp can hold in registers
PAGE_ROWS = 16  # divides the size of a cache's pages
SHORTEST_PART = 256  # keys: fewer are not worth a thread block of their own
TABLE_COLUMNS = 4  # of the tables that say how keys are split
SUM_TILE = 8  # the side of the tiles in which dq is summed
BLOCK_UNITS = (64, 128)  # a block mask's sizes are multiples of the first. Those of the second allow larger tiles.
WAYS = 4  # the threads to which mma deals a row's columns, pair by pair
SCORE, BATCH, HEAD, QUERY, KEY = range(5)  # the slots of a `score_mod`'s inputs. A `mask_mod` has them too.
PEAK, SUM, DELTA = range(3)  # what the backward pass knows of a query
ROW_FACTS = 4  # floats a query: one 16-byte copy


def loaded_width(dim: int, padded: bool) -> int:
    """TMA takes as long over half a line as over a whole one, so a 16-bit tile may be padded to lines of 64."""
    return dim + -dim % 64 if padded else dim


@dataclass(frozen=True)
class RowsConfig(Config):
    """For the small kernels that only stream memory."""

    rows: int
    cols: int
    warps: int = 4
    parts: int = 1  # partial results read at a time


@dataclass(frozen=True)
class AttentionConfig(TensorCoreConfig):
    rows: int  # queries a thread block
    cols: int  # keys a step
    warps: int = 4
    stages: int = 2  # copies of K and V in shared memory; with 1, each loads while the other is used
    hold_q: bool = False  # Q stays in registers
    group: int = 8  # heads that are launched together, heaviest tiles first; their K and V should fit in L2
    split: bool = False  # split-KV decoding: a key head's query heads share a tile, and thread blocks share the keys
    chunk: int = 0  # for wide heads: this many of their columns at a time, and the output in a float32 buffer
    stream_q: bool = False  # with `chunk`: Q is loaded again for each block of keys
    staged: bool = False  # each step is summed apart, then added
    ahead: bool = False  # if specialized: the next tile's Q loads while this tile's is in use
    turns: bool = False  # if specialized: the warpgroups multiply in turn (ping-pong)
    warp_cols: int = 1  # for wide heads: the warps that share a band of rows, each with some of the output's columns
    padded: bool = False  # if specialized: tiles are loaded in whole lines, of which the products use the head's part

    def shares_tile(self, spec: "AttentionFeatures") -> bool:
        """Whether one tile serves as keys and values. With wgmma their products are a step apart, so it cannot."""
        return spec.shared_values and not self.specialized

    def shared_bytes(self, spec: "AttentionFeatures") -> int:
        head_dim, value_dim = (loaded_width(dim, self.padded) for dim in (spec.head_dim, spec.value_dim))
        item, q, mask = BYTES[spec.dtype], self.rows * head_dim, spec.mask_bytes * self.rows * self.cols
        if self.chunk:
            q = self.stages * self.rows * self.chunk if self.stream_q else q
            return (q + 2 * self.stages * self.cols * self.chunk) * item + mask
        stage = self.cols * (head_dim if self.shares_tile(spec) else head_dim + value_dim) * item + mask
        if self.specialized:
            return self.specialized_bytes(self.warps * self.warp_cols, (1 + self.ahead) * q * item, self.stages * stage)
        scores = self.rows * self.cols * 4 if self.warp_cols > 1 else 0
        return max(q * item + self.stages * stage + scores, 0 if self.split else self.rows * spec.value_dim * item)


@dataclass(frozen=True)
class BackwardConfig(TensorCoreConfig):
    rows: int  # of the side that a thread block holds: keys for dk and dv, else queries
    cols: int  # of the side that it scans
    warp_rows: int = 4
    warp_cols: int = 1  # above 1, the weights and their gradients pass through shared memory
    stages: int = 2
    hold: bool = False  # the held side stays in registers
    group: int = 8
    chunk: int = 0  # for wide heads: inner products take this many columns at a time
    columns: int = 0  # with `chunk`: of a gradient, a thread block
    staged: bool = False
    ahead: bool = False  # if specialized: the next tile's held side loads while this tile's is in use
    padded: bool = False  # as for the forward pass
    split: bool = False  # with dq: each query head has its own thread blocks, which add to sums of dk and dv too

    def width(self, head_dim: int) -> int:
        """How many of a gradient's columns a tile has."""
        return self.columns if self.chunk else head_dim

    def shared_bytes(self, spec: "AttentionBackward") -> int:
        item, scores, by_keys = BYTES[spec.dtype], self.rows * self.cols, spec.holds_keys
        both, facts = (
            sum(loaded_width(dim, self.padded) for dim in (spec.head_dim, spec.value_dim)),
            (self.cols if by_keys else self.rows) * ROW_FACTS * 4,
        )
        passed = (2 if self.warp_cols > 1 else spec.adds_dq) * scores * item
        small = spec.mask_bytes * scores + facts
        if self.specialized:
            held = (1 + self.ahead) * self.rows * both * item
            scanned = self.stages * (self.cols * both * item + spec.mask_bytes * scores)
            facts *= self.stages if by_keys else 1 + self.ahead
            # Of dk and dv, one whose warps have no whole number of lines leaves through narrower panels of its own.
            warps, whole = self.warp_rows * self.warp_cols, 64 * self.warp_cols
            is_mixed = spec.head_dim % whole != spec.value_dim % whole
            return self.specialized_bytes(warps, held, scanned, facts, passed, is_mixed * warps * 16 * 32 * item)
        if self.chunk:
            products = 2 * self.stages * (self.rows + self.cols) * self.chunk
            tiles = (products + (2 * self.cols + self.rows * spec.adds_dq) * self.columns) * item + small
        elif spec.gradients == "mask":
            tiles = self.stages * ((self.rows + self.cols) * both * item + small)
        else:
            tiles = self.rows * both * item + self.stages * (self.cols * both * item + small)
        return max(tiles + passed, scores * 4 if spec.gradients == "mask" else self.rows * self.columns * item)


@dataclass(frozen=True)
class AttentionFeatures(Spec):
    """Causality and windows are not here: every kernel takes a band of keys at run time."""

    head_dim: int = one_of(HEAD_DIMS, 64)
    value_dim: int = one_of(HEAD_DIMS, 64)
    layout: str = one_of(("dense", "varlen", "cache", "paged"), "dense")
    mask: str | None = one_of(("bool", *FLOATS, None), None)  # its dtype
    mask_by_row: bool = False  # the mask is one value a query, broadcast over the keys
    softcap: bool = False
    dropout: bool = False
    tf32: bool = False  # float32 in one TF32 pass, not three
    formula: str | None = None  # the digest of a bias that the user's program defines
    score_mod: str | None = expression_field()  # in the backward pass, with its derivatives as further outputs
    mask_mod: str | None = expression_field()
    # Under a block mask: the largest of BLOCK_UNITS that divides its blocks' sizes, which the tiles must divide.
    query_unit: int = one_of((0, *BLOCK_UNITS), 0, keyword=True)
    key_unit: int = one_of((0, *BLOCK_UNITS), 0, keyword=True)
    mask_bits: bool = field(default=False, kw_only=True)  # in place of a mask_mod, it reads what `PackMask` wrote

    # Fields of the forward pass alone.
    shared_values = False
    packed_queries = False

    @property
    def holds_keys(self) -> bool:
        """Whether a thread block holds keys and scans queries."""
        return False

    @property
    def has_packed_queries(self) -> bool:
        return self.layout == "varlen" or self.packed_queries

    @property
    def is_sparse(self) -> bool:
        """Whether it follows a block mask's lists."""
        return self.query_unit > 0

    def check(self) -> None:
        if self.mask not in (None, "bool", self.dtype, "float32"):
            raise ValueError(f"mask is {self.mask}, but must be bool, float32 or the dtype, {self.dtype}")
        if not self.is_sparse == (self.key_unit > 0) >= (self.mask_mod is not None or self.mask_bits):
            raise ValueError("query_unit and key_unit go together, and mask_mod and mask_bits need them")
        if (self.is_sparse or self.score_mod) and self.layout != "dense":
            raise ValueError("a score_mod or a block mask is given, so layout must be dense")

    @property
    def scales_scores(self) -> bool:
        """Whether the kernels multiply each score by the scale, because a change to the scores needs natural ones.

        Otherwise they keep q . k: a positive scale commutes with the maximum, and costs nothing inside the exponent.
        """
        return bool(self.softcap or self.formula or self.score_mod) or self.mask not in (None, "bool")

    @property
    def widest(self) -> int:
        return max(self.head_dim, self.value_dim)

    @property
    def mask_bytes(self) -> int:
        """Of shared memory, for each score."""
        return BYTES[self.mask] if self.mask and not self.mask_by_row else 0


@dataclass(frozen=True)
class Attention(AttentionFeatures):
    operator = "attention"
    config_type = AttentionConfig

    sinks: bool = False
    shared_values: bool = False  # latent attention: the values are the keys' first columns, and are not loaded again
    packed_queries: bool = False  # with a cache: each sequence has its own number of queries, packed end to end
    true_peaks: bool = False  # the statistics hold each row's largest logit, and not just one near it

    def check(self) -> None:
        super().check()
        if self.shared_values and self.value_dim > self.head_dim:
            raise ValueError("shared_values is true, so value_dim must be at most head_dim")
        if self.packed_queries and self.layout not in ("cache", "paged"):
            raise ValueError("packed_queries is true, so layout must be cache or paged")


@dataclass(frozen=True)
class AttentionBackward(AttentionFeatures):
    operator = "attention_backward"
    config_type = BackwardConfig

    gradients: str = one_of(("q", "k", "v", "kv", "qk", "qkv", "mask"), "qkv")
    # A bit for the slot of each tensor that the score_mod reads and that needs a gradient. It is found beside dk.
    learnt: int = 0

    @property
    def learnt_slots(self) -> tuple[int, ...]:
        return tuple(slot for slot in range(self.learnt.bit_length()) if self.learnt >> slot & 1)

    @property
    def holds_keys(self) -> bool:
        return self.gradients not in ("q", "mask")

    @property
    def adds_dq(self) -> bool:
        """Whether it holds keys, and adds each step's share of dq to float32 sums, in no fixed order."""
        return self.gradients in ("qk", "qkv")

    def check(self) -> None:
        super().check()
        if self.gradients == "mask" and self.mask in (None, "bool"):
            raise ValueError('gradients is "mask", so mask must be a floating dtype')
        if self.score_mod or self.learnt:
            expression = parse(self.score_mod or "float32 constant[0.0]; return 0")
            reads = [at for at in expression.places(READ) if expression.nodes[at].slot in self.learnt_slots]
            if len(expression.outputs) != 2 + len(reads):
                raise ValueError("score_mod must give its derivatives by the score and by each read that is learnt")


@dataclass(frozen=True)
class RowStatistics(Spec):
    """What the backward pass needs to know of each query."""

    operator = "row_statistics"
    config_type = RowsConfig


@dataclass(frozen=True)
class QueryGradient(Spec):
    """dq, from its float32 sums. It finishes dk and dv too, where those are summed so."""

    operator = "query_gradient"
    config_type = RowsConfig


@dataclass(frozen=True)
class DivideKeys(Spec):
    """Shares a decoding kernel's thread blocks out among the sequences. Its dtype means nothing."""

    operator = "divide_keys"
    config_type = RowsConfig

    packed_queries: bool = False
    packed_keys: bool = False


@dataclass(frozen=True)
class ClassifyBlocks(Spec):
    """Which blocks of scores a mask_mod hides in part, and which not at all. Its dtype means nothing."""

    operator = "classify_blocks"
    config_type = RowsConfig

    mask_mod: str | None = expression_field()  # None hides nothing


@dataclass(frozen=True)
class ClassifyMask(Spec):
    """The same for a dense boolean mask, in square blocks as wide as its config. Its dtype means nothing."""

    operator = "classify_mask"
    config_type = RowsConfig


@dataclass(frozen=True)
class PackMask(Spec):
    """A mask_mod's values in the partial blocks, as bits. Its dtype means nothing."""

    operator = "pack_mask"
    config_type = RowsConfig

    mask_mod: str | None = expression_field()  # None hides nothing
    group: int = one_of(BLOCK_UNITS, BLOCK_UNITS[-1])  # the unit of the side that attention scans
    by_key: bool = False  # for a kernel that holds keys


@dataclass(frozen=True)
class SortBlocks(Spec):
    """The order of a block mask's rows by their work, or the list of a row's blocks. Its dtype means nothing."""

    operator = "sort_blocks"
    config_type = RowsConfig


@dataclass(frozen=True)
class Merge(Spec):
    """Attention over all keys, from attention over disjoint sets of them."""

    operator = "merge"
    config_type = RowsConfig

    part_dtype: str = one_of(FLOATS, "float32")
    sinks: bool = False
