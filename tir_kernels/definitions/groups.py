"""Which rows a tile of a grouped product takes, and which of the weight's outputs.

A *slot* is one tile's worth of one group's rows. The number of slots depends on the shapes alone, so one captured graph
serves any groups. Whatever is read from a tensor is clamped before it is an index.
"""

from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.sequences import checked, clamp, integers
from tir_kernels.definitions.blocks import Formula, let, narrow, scalar, tensor
from tir_kernels.specs import GemmConfig
from tir_kernels.specs.experts import HALVES_PAIRED, INTERLEAVED, Grouped


def settled(name: str, value: Expr) -> Expr:
    """As `let`, for a number that is not negative and comes from look-ups.

    To find the regions that a block touches, TVM puts the value of every signed `let` back in its place. With clamped
    look-ups that depend on one another, that takes minutes. It leaves unsigned ones alone.
    """
    return let(name, value.astype("uint32")).astype("int32")


def names_an_expert(id: Expr, experts: Expr) -> Expr:
    return T.And(id >= 0, id < experts.astype(id.ty.dtype))


def bounds(Offsets: Buffer, group: Expr, M: Expr) -> tuple[Expr, Expr]:
    start, end = extent(Offsets, group, M)
    return settled("start", start), settled("end", end)


def extent(Offsets: Buffer, group: Expr, M: Expr) -> tuple[Expr, Expr]:
    """A group's first row and the one after its last. The rows after the last offset are one more group."""
    start = blocks.read(Offsets, group > 0, (group - 1,))
    end = blocks.read(Offsets, group < narrow(*Offsets.shape)[0], (group,), M)
    return checked(start, M), checked(end, M)


def token_of(Tokens: Buffer, row: Expr, tokens: Expr) -> Expr:
    """Any token will do for a row past the last."""
    return clamp(Tokens[T.min(row, narrow(*Tokens.shape)[0] - 1)], 0, tokens - 1)


@dataclass(frozen=True)
class Slot:
    expert: Expr
    top: Expr
    end: Expr  # of its group's rows
    has_weight: Expr  # if not, its rows are 0


class Groups:
    """Declares what says which of M rows belong to which of E weights."""

    def __init__(self, spec: Grouped, config: GemmConfig, experts: Expr, height: Expr) -> None:
        self.spec, self.rows, (self.E, self.M) = spec, config.rows, narrow(experts, height)
        self.is_persistent = config.specialized
        if spec.ids:
            self.Ids, self.slots = tensor("Ids", (height,), spec.ids, dense_rows=False), self.M
            self.choices = scalar("choices", "int32") if spec.gathered else None
        else:
            self.Offsets, self.slots = integers("Offsets", (experts,)), T.truncdiv(self.M, self.rows) + self.E + 1
            self.Tokens = integers("Tokens", (height,)) if spec.gathered else None

    def slot(self, number: Expr) -> Slot:
        if self.spec.ids:
            id = let("id", self.Ids[number])
            return Slot(settled("expert", checked(id, self.E - 1)), number, number + 1, names_an_expert(id, self.E))
        if self.is_persistent:
            # These thread blocks have fixed shares, and keep in step only if none skips a tile. Out of step, each would
            # read the same weights from memory at a time of its own. So the empty slots all come last.
            group, within = blocks.part_of(number, self.E, self.slots_of)
            start, end = bounds(self.Offsets, group, self.M)
        else:
            group = self.group_of(number)
            start, end = bounds(self.Offsets, group, self.M)
            within = number - self.first_slot(group, start)
        top = settled("top", start + within * self.rows)
        blocks.skip_unless(top < end)
        return Slot(settled("expert", T.min(group, self.E - 1)), top, end, T.And(group < self.E, top < end))

    def slots_of(self, group: Expr) -> Expr:
        start, end = extent(self.Offsets, group, self.M)
        return blocks.count(T.max(end - start, 0), self.rows)

    def first_slot(self, group: Expr, start: Expr) -> Expr:
        """This leaves each group enough slots, and at most one too many, with no sum over the groups before it."""
        return T.truncdiv(start, self.rows) + group

    def group_of(self, number: Expr) -> Expr:
        """The last group that starts at this slot or before."""
        return blocks.last_where("group", self.E, lambda g: self.first_slot(g, T.max(self.Offsets[g - 1], 0)) <= number)

    def input_rows(self, slot: Slot, by_tma: bool) -> Formula:
        """A function of (row, the input's height): whether the row has to be loaded, and from which of the input's."""

        def place(row: Expr, height: Expr) -> tuple[Expr, Expr]:
            if not self.spec.gathered:  # TMA is slow to pad a box, and the next group's rows do no harm
                return row < (height if by_tma else slot.end), row
            if self.spec.ids:
                return row < slot.end, T.min(T.truncdiv(slot.top, self.choices), height - 1)
            return row < slot.end, token_of(self.Tokens, row, height)

        return place


class Columns:
    """Which of a weight's outputs a tile multiplies, and which sums make each of its N results.

    Under a gate, a tile of `cols` sums gives half as many results. Where the weight has the gate's outputs first and
    up's after them, the tile takes `run` of each in turn. With half a warp's share for a run, the two sums of a result
    end in the registers of one thread, and the product is one as wide as any other.
    """

    def __init__(self, pairing: str | None, cols: int, run: int, N: Expr) -> None:
        self.pairing, self.N, self.run = pairing, N, 1 if pairing == INTERLEAVED else run
        self.results = cols // 2 if pairing else cols

    def output(self, left: Expr, column: Expr) -> Expr:
        """The weight's output in this column of the tile whose first result is `left`."""
        if self.pairing != HALVES_PAIRED:
            return (2 * left if self.pairing else left) + column
        return column // self.run % 2 * self.N + left + column // (2 * self.run) * self.run + column % self.run

    @property
    def sources(self) -> list[Formula]:
        """For each sum that goes into a result, its column as a function of the result's."""
        if not self.pairing:
            return [lambda j: j]
        return [lambda j, half=half: (j // self.run * 2 + half) * self.run + j % self.run for half in (0, 1)]
