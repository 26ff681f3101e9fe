"""The vocabulary of definitions. Each call adds one TensorIR block, which computes a whole tile.

Every block is tagged with its role. Schedules find blocks by role and by what they read and write, so a name is only
for the reader of the printed TensorIR and CUDA: it may be anything, and may repeat.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import float8
from tir_kernels.specs import BYTES

Formula = Callable[..., Expr]  # an element's indices -> its value
Index: TypeAlias = Expr | int
Place = Callable[..., tuple[Expr, Sequence[Index]]]  # a tile's element -> whether the tensor has it, and where

ROLE = "tk.role"
TILE = "tile"  # the block around all others: one thread block's work
LOAD = "load"  # copies a tile of a tensor
STORE = "store"  # writes a tile of a tensor
ADD = "add"  # adds a tile into a tensor that other tiles add to as well
PRODUCT = "product"  # a matrix product
FOLD = "fold"  # any other reduction
MAP = "map"  # an elementwise formula. The roles below are maps of which a schedule has to know more.
RESULT = "result"  # rounds a tile that a store then only copies out
ACCUMULATED = "accumulated"  # a product's sums once its main loop has ended: the epilogue starts here
CONVERT = "convert"  # turns quantized codes into 16-bit numbers
EAGER = "eager"  # is best done early: it waits for memory, or it ends the lives of tiles that take many registers
RESCALE_TEST = "rescale_test"  # see `rescale_test`
RESCALE = "rescale"  # see `lazy_rescale`

SCAN = "tk.scan"  # marks the loop of a `scan`
UNEVEN = "tk.uneven"  # on the block of `tiles`: the condition under which tiles differ in their work
ALIGNMENT = "tk.alignment"  # on a load: the bytes that its tensor's rows are aligned to, if fewer than 16
GATHERED = "tk.gathered"  # on a load: each of its rows is looked up in a tensor
IN_PIECES = "tk.in_pieces"  # on a sum: one running total would round too much
OPERAND_DTYPES = "tk.operand_dtypes"  # on a product: what its two tiles' elements stand for
SEARCH = "tk_last_where"  # the call that stands for a `last_where`
WALK = "tk_part_of"  # and the one for a `part_of`

f32 = T.float32

_block_names: ContextVar[set[str]] = ContextVar("block_names")


def identifier(name: str) -> str:
    """A name goes on into the generated CUDA, where it must be no more than a name."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(f"a name is {name!r}; it must be a letter followed by letters, digits and underscores")
    return name


def unique(name: str) -> str:
    """TVM's schedules address a block by its name, so a name that is taken gets a number."""
    taken, numbered = _block_names.get(), (f"{name}_{number}" for number in itertools.count(2))
    name = next(each for each in itertools.chain([identifier(name)], numbered) if each not in taken)
    taken.add(name)
    return name


def sizes(names: str) -> list[tirx.Var]:
    """Run-time sizes. Offsets need 64 bits, and TVM gives shapes and strides one type."""
    return [tirx.Var(name, "int64") for name in names.split()]


def narrow(*values: Expr) -> list[Expr]:
    """Sizes as 32-bit numbers, which is all that a position needs."""
    return [T.Cast("int32", value) for value in values]


def tensor(name: str, shape: Sequence[Index], dtype: str, dense_rows: bool = True) -> Buffer:
    """Declares the argument of this name, with run-time strides. With `dense_rows` the last of them is 1."""
    strides = [tirx.Var(f"{name}_stride{axis}", "int64") for axis in range(len(shape))]
    if dense_rows:
        strides[-1] = T.int64(1)
    extents = [T.int64(size) if isinstance(size, int) else size for size in shape]
    return T.arg(name, T.Buffer(extents, float8.stored_as(dtype), strides=strides, align=BYTES[dtype]))


def scalar(name: str, dtype: str = "float32") -> Expr:
    """Declares the argument of this name."""
    return T.arg(name, tirx.Var(name, dtype))


def let(name: str, value: Expr) -> Expr:
    """A value that is worked out once, here."""
    return IRBuilder.name(name, T.Bind(value))


def last_where(name: str, last: Expr, holds: Formula) -> Expr:
    """The greatest n from 1 to `last` for which holds(n), or else 0. It has to hold for all below that too."""
    n = tirx.Var("n", "int32")
    return let(name, tirx.call_pure_extern("int32", SEARCH, tirx.Let(n, T.int32(0), holds(n)), last))


def part_of(number: Expr, last: Expr, size: Formula) -> tuple[Expr, Expr]:
    """Parts 0 to `last` lie end to end, and part n has size(n) items. Gives an item's part, and its number within it.

    The last part has no end. The sizes must be the same for all tiles.
    """
    n = tirx.Var("n", "int32")
    found = let("found", tirx.call_pure_extern("uint64", WALK, tirx.Let(n, T.int32(0), size(n)), last, number))
    part, within = (half.astype("uint32") for half in (found >> T.uint64(32), found))
    return let("part", part).astype("int32"), let("within", within).astype("int32")


def count(size: Index, tile: Index) -> Expr:
    """How many tiles cover `size`, which is not negative."""
    return T.truncdiv(size + (tile - 1), tile)


@contextmanager
def kernel(name: str) -> Iterator[IRBuilder]:
    outer = _block_names.set({"root"})
    try:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_name(name)
            T.func_attr({"tirx.noalias": True})
            yield builder
    finally:
        _block_names.reset(outer)


@contextmanager
def block(name: str, role: str, extents: Sequence[Index], kinds: str = "") -> Iterator[list[Expr]]:
    """`kinds` has an S for each spatial axis and an R for each that is reduced."""
    with T.grid(*extents) as loops, T.sblock(unique(name)):
        T.sblock_attr({ROLE: role})
        axes = T.axis.remap(kinds or "S" * len(extents), loops if len(extents) > 1 else [loops])
        yield list(axes) if len(extents) > 1 else [axes]


@contextmanager
def tiles(*extents: Index, uneven: Expr | None = None) -> Iterator[list[Expr]]:
    """The grid: independent pieces of work, one a thread block. Gives a piece's index along each axis.

    Where `uneven` holds, the amount of work changes along the last axis, as it does under a causal mask.
    """
    with block("tile", TILE, extents) as at:
        T.sblock_attr({} if uneven is None else {UNEVEN: uneven})
        T.reads()  # inferred regions would mention values that are known only inside the tile
        T.writes()
        yield at


def skip_unless(has_work: Expr) -> None:
    """A promise, made before a tile's first block: where this is false the tile writes nothing, so it need not run."""
    let("has_work", T.likely(has_work))


@contextmanager
def scan(name: str, steps: Expr, *state: Buffer) -> Iterator[tuple[Expr, list[Buffer]]]:
    """A main loop that carries `state` from step to step. Gives the step's number, and a successor for each tile.

    A step reads the state and writes all its successors, which become the state when it ends. Two buffers in place of
    one that is updated keep a step's data flow free of cycles, which TVM's schedule primitives need.
    """
    with T.serial(steps, annotations={SCAN: 1}) as step, T.sblock(unique(name)):
        number = T.axis.opaque(2**31 - 1, IRBuilder.name(name, step))
        successors = [temporary(f"new_{old.name}", old.shape, old.dtype) for old in state]
        with T.sblock(unique(f"{name}_step")):
            yield number, successors
        for old, new in zip(state, successors, strict=True):
            assign(old, lambda *at, new=new: new[at], f"carry_{old.name}")


def temporary(name: str, shape: Sequence[Index], dtype: str = "float32") -> Buffer:
    """A tile that has yet to be written."""
    return IRBuilder.name(identifier(name), T.sblock_alloc_buffer(shape, dtype))


def assign(target: Buffer, formula: Formula, name: str = "", role: str = MAP) -> Buffer:
    """target[at] = formula(at)."""
    with block(name or target.name, role, target.shape) as at:
        T.buffer_store(target, formula(*at), at)
    return target


def compute(name: str, shape: Sequence[Index], formula: Formula, dtype: str = "float32", role: str = MAP) -> Buffer:
    """A new tile whose elements are formula(at), rounded to `dtype`."""
    return assign(temporary(name, shape, dtype), lambda *at: tirx.convert(formula(*at)).astype(dtype), role=role)


def accumulated(sums: Buffer) -> Buffer:
    """A copy of sums that have ended. What follows may read any of its elements, whichever thread added them up."""
    return compute("ended", sums.shape, lambda *at: sums[at], sums.dtype, ACCUMULATED)


def zero(*at: Expr) -> Expr:
    return f32(0)


def zeros(name: str, shape: Sequence[Index]) -> Buffer:
    """A new float32 tile of zeros."""
    return compute(name, shape, zero)


def fold(
    target: Buffer,
    extent: Index,
    start: Formula,
    combine: Formula,
    term: Formula,
    role: str = FOLD,
    annotations: Mapping[str, object] | None = None,
) -> Buffer:
    """target[at] = start(at), combined with term(at, r) for each r below `extent`."""
    with block(target.name, role, [*target.shape, extent], "S" * len(target.shape) + "R") as (*at, r):
        T.sblock_attr(dict(annotations or {}))
        with T.init():
            T.buffer_store(target, start(*at), at)
        T.buffer_store(target, combine(target[tuple(at)], term(*at, r)), at)
    return target


def add_up(target: Buffer, extent: Index, term: Formula, start: Formula = zero, in_pieces: bool = False) -> Buffer:
    return fold(target, extent, start, tirx.Add, term, annotations={IN_PIECES: 1} if in_pieces else None)


@dataclass(frozen=True)
class View:
    """A tile, perhaps seen transposed, and perhaps only the first `width` of its stored columns."""

    buffer: Buffer
    transposed: bool = False
    width: int | None = None
    stands_for: str | None = None  # the 8-bit float whose codes a tile of uint8 holds

    @property
    def dtype(self) -> str:
        return self.stands_for or str(self.buffer.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, rows, cols = map(int, self.buffer.shape)
        cols = self.width or cols
        return (*outer, cols, rows) if self.transposed else (*outer, rows, cols)

    def __getitem__(self, at: tuple[Index, ...]) -> Expr:
        *outer, i, j = at
        return self.buffer[(*outer, j, i) if self.transposed else (*outer, i, j)]


def transposed(tile: Buffer, width: int | None = None) -> View:
    """The tile with its last two axes exchanged. Nothing moves: a product reads it the other way round."""
    return View(tile, transposed=True, width=width)


def rescale_test(shape: Sequence[Index], test: Formula) -> None:
    """Says when the online softmax has to rescale: in a row where `test` holds for some element.

    Once a row's maximum has settled, most steps change nothing by rescaling. So the definition promises that in any
    other row each `lazy_rescale` of this step is a mere copy, and a warp in which no row passes the test skips them,
    together with the shuffles and exponentials that only they need.
    """
    compute("must_rescale", shape, test, "int32", RESCALE_TEST)


def lazy_rescale(target: Buffer | str, usual: Buffer | View, change: Formula) -> Buffer:
    """target[at] = change(usual[at], at), which is just usual[at] unless the row passed the `rescale_test`.

    The lowering takes the first element that the formula reads for that usual value, so it must read no other before.
    """
    target = temporary(target, usual.shape) if isinstance(target, str) else target
    return assign(target, lambda *at: change(usual[at], *at), role=RESCALE)


def product(
    target: Buffer | str, a: Buffer | View, b: Buffer | View, start: Formula = zero, staged: bool = False
) -> Buffer:
    """target[i, j] = start(i, j) + the sum over k of a[i, k] b[j, k], in float32. Leading axes are batches.

    With `staged` the sum is made apart and then added, which keeps the rounding errors of a long scan small.
    """
    if isinstance(target, str):
        target = temporary(target, (*a.shape[:-1], b.shape[-2]))
    if staged:
        part = product(f"{target.name}_part", a, b)
        return assign(target, lambda *at: start(*at) + part[at])

    a_dtype, b_dtype = str(a.dtype), str(b.dtype)

    def term(*at: Expr) -> Expr:
        *outer, i, j, k = at
        return float8.value(a[(*outer, i, k)], a_dtype) * float8.value(b[(*outer, j, k)], b_dtype)

    return fold(target, a.shape[-1], start, tirx.Add, term, PRODUCT, {OPERAND_DTYPES: [a_dtype, b_dtype]})


def read(source: Buffer, inside: Expr, at: Sequence[Index], otherwise: Expr | int = 0) -> Expr:
    """One element of a tensor, which is not touched unless `inside` holds."""
    fill = tirx.const(otherwise, source.dtype) if isinstance(otherwise, int) else otherwise
    return T.if_then_else(inside, source[tuple(at)], fill)


def read_nearest(source: Buffer, *at: Index) -> Expr:
    """One element of a tensor, or past an edge the last one.

    So a dimension of size 1 is broadcast, and a result that will be dropped needs no guard.
    """
    return source[tuple(T.min(index, size - 1) for index, size in zip(at, narrow(*source.shape), strict=True))]


def load(
    name: str,
    shape: Sequence[Index],
    source: Buffer,
    place: Place,
    transform: Formula | None = None,
    alignment: int | None = None,
    gathered: bool = False,
) -> Buffer:
    """A tile of `source`, zero beyond its edges. `transform` applies to each element that is there.

    The tensor's rows are whole vectors of 16 bytes, or of `alignment` bytes if that is given. `gathered` says
    that `place` reads the number of each row from a tensor.
    """

    def element(*at: Expr) -> Expr:
        inside, where = place(*at)
        value = transform(source[tuple(where)]) if transform else source[tuple(where)]
        return T.if_then_else(inside, value, tirx.const(0, value.ty.dtype))

    tile = temporary(name, shape, element(*(T.int32(0) for _ in shape)).ty.dtype)
    with block(name, LOAD, shape) as at:
        T.sblock_attr({} if alignment is None else {ALIGNMENT: alignment})
        T.sblock_attr({GATHERED: 1} if gathered else {})
        T.buffer_store(tile, element(*at), at)
    return tile


def store(name: str, shape: Sequence[Index], target: Buffer, place: Place, formula: Formula) -> None:
    """Write a tile of `target`, up to its edges."""
    with block(name, STORE, shape) as at:
        inside, where = place(*at)
        with T.If(inside), T.Then():
            T.buffer_store(target, formula(*at), list(where))


def store_rounded(name: str, shape: Sequence[Index], target: Buffer, place: Place, formula: Formula) -> None:
    """As `store`, by way of a tile in the target's dtype. A schedule can then write that out in whole lines."""
    result = compute(f"{name}_tile", shape, formula, target.dtype, RESULT)
    store(name, shape, target, place, lambda *at: result[at])


def add_into(name: str, tile: Buffer, target: Buffer, place: Place) -> None:
    """Add a tile to `target`, which other tiles add to as well."""
    with block(name, ADD, tile.shape) as at:
        inside, where = place(*at)
        with T.If(inside), T.Then():
            T.buffer_store(target, target[tuple(where)] + tile[tuple(at)], list(where))
