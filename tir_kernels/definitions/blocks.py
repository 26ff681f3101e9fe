"""The vocabulary of definitions. Each call adds one TensorIR block, named after the buffer that it writes.

A block is tagged with its role, so a schedule can treat all blocks of a role alike and need not know every feature.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.specs import BYTES

Formula = Callable[..., Expr]
Index: TypeAlias = Expr | int
Place = Callable[..., tuple[Expr, Sequence[Index]]]  # a tile's element -> whether the tensor has it, and where

ROLE = "tk.role"
LOAD, STORE, ADD, MAP, FOLD, PRODUCT = "load", "store", "add", "map", "fold", "product"
ALARM, SELDOM = "alarm", "seldom"  # maps, of which the first says whether the others change anything
SCAN = "tk.scan"  # marks the loop of a `scan`
UNEVEN = "tk.uneven"  # marks the block of `tiles`

f32 = T.float32


def sizes(names: str) -> list[tirx.Var]:
    """Run-time sizes. Offsets need 64 bits, and TVM gives shapes and strides one type."""
    return [tirx.Var(name, "int64") for name in names.split()]


def narrow(*values: Expr) -> list[Expr]:
    """Positions need only 32 bits."""
    return [T.Cast("int32", value) for value in values]


def tensor(name: str, shape: Sequence[Index], dtype: str, dense_rows: bool = True) -> Buffer:
    """The kernel's next argument, with run-time strides. With `dense_rows` the last of them is 1."""
    strides = [tirx.Var(f"{name}_stride{axis}", "int64") for axis in range(len(shape))]
    if dense_rows:
        strides[-1] = T.int64(1)
    extents = [T.int64(size) if isinstance(size, int) else size for size in shape]
    return T.arg(name, T.Buffer(extents, dtype, strides=strides, align=BYTES[dtype]))


def scalar(name: str, dtype: str = "float32") -> Expr:
    """The kernel's next argument."""
    return T.arg(name, tirx.Var(name, dtype))


def let(name: str, value: Expr) -> Expr:
    return IRBuilder.name(name, T.Bind(value))


def count(size: Index, tile: Index) -> Expr:
    """How many tiles cover `size`, which is not negative."""
    return T.truncdiv(size + (tile - 1), tile)


@contextmanager
def kernel(name: str) -> Iterator[IRBuilder]:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name(name)
        T.func_attr({"tirx.noalias": True})
        yield builder


@contextmanager
def block(name: str, role: str, extents: Sequence[Index], kinds: str = "") -> Iterator[list[Expr]]:
    with T.grid(*extents) as loops, T.sblock(name):
        T.sblock_attr({ROLE: role})
        axes = T.axis.remap(kinds or "S" * len(extents), loops if len(extents) > 1 else [loops])
        yield list(axes) if len(extents) > 1 else [axes]


@contextmanager
def tiles(*extents: Index, uneven: Expr | None = None) -> Iterator[list[Expr]]:
    """The independent pieces of a kernel's work. Where `uneven` holds, their work changes along the last axis."""
    with block("tile", "tile", extents) as at:
        T.sblock_attr({} if uneven is None else {UNEVEN: uneven})
        T.reads()  # inferred regions would mention values that are known only inside the tile
        T.writes()
        yield at


@contextmanager
def scan(name: str, steps: Expr, *state: Buffer) -> Iterator[tuple[Expr, list[Buffer]]]:
    """A step reads the state and writes its successors. Kept apart, they leave the step acyclic, as schedules need."""
    with T.serial(steps, annotations={SCAN: 1}) as step, T.sblock(name):
        number = T.axis.opaque(2**31 - 1, IRBuilder.name(name, step))
        successors = [temporary(f"new_{old.name}", old.shape, old.dtype) for old in state]
        with T.sblock(f"{name}_step"):
            yield number, successors
        for old, new in zip(state, successors, strict=True):
            assign(old, lambda *at, new=new: new[at], f"carry_{old.name}")


def temporary(name: str, shape: Sequence[Index], dtype: str = "float32") -> Buffer:
    return IRBuilder.name(name, T.sblock_alloc_buffer(shape, dtype))


def assign(target: Buffer, formula: Formula, name: str = "", role: str = MAP) -> Buffer:
    with block(name or target.name, role, target.shape) as at:
        T.buffer_store(target, formula(*at), at)
    return target


def compute(name: str, shape: Sequence[Index], formula: Formula, dtype: str = "float32") -> Buffer:
    return assign(temporary(name, shape, dtype), formula)


def zeros(name: str, shape: Sequence[Index]) -> Buffer:
    return compute(name, shape, nothing)


def rounded(name: str, shape: Sequence[Index], formula: Formula, dtype: str) -> Buffer:
    return compute(name, shape, lambda *at: formula(*at).astype(dtype), dtype)


def nothing(*at: Expr) -> Expr:
    return f32(0)


def fold(target: Buffer, extent: Index, start: Formula, combine: Formula, term: Formula, role: str = FOLD) -> Buffer:
    """target[at] = start(at), combined with term(at, r) for each r below `extent`."""
    with block(target.name, role, [*target.shape, extent], "S" * len(target.shape) + "R") as (*at, r):
        with T.init():
            T.buffer_store(target, start(*at), at)
        T.buffer_store(target, combine(target[tuple(at)], term(*at, r)), at)
    return target


def add_up(target: Buffer, extent: Index, term: Formula, start: Formula = nothing) -> Buffer:
    return fold(target, extent, start, tirx.Add, term)


@dataclass(frozen=True)
class View:
    """A tile, perhaps seen transposed."""

    buffer: Buffer
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, rows, cols = map(int, self.buffer.shape)
        return (*outer, cols, rows) if self.transposed else (*outer, rows, cols)

    def __getitem__(self, at: tuple[Index, ...]) -> Expr:
        *outer, i, j = at
        return self.buffer[(*outer, j, i) if self.transposed else (*outer, i, j)]


def transposed(tile: Buffer) -> View:
    return View(tile, transposed=True)


def alarm(shape: Sequence[Index], test: Formula) -> None:
    """A promise: in a row where the test holds for no element, each `seldom` tile of this step is a mere copy."""
    assign(temporary("alarm", shape, "int32"), lambda *at: test(*at).astype("int32"), role=ALARM)


def seldom(target: Buffer | str, usual: Buffer | View, change: Formula) -> Buffer:
    """target[at] = change(usual[at], at). The formula must read that first argument before any other element."""
    target = temporary(target, usual.shape) if isinstance(target, str) else target
    return assign(target, lambda *at: change(usual[at], *at), role=SELDOM)


def product(
    target: Buffer | str, a: Buffer | View, b: Buffer | View, start: Formula = nothing, staged: bool = False
) -> Buffer:
    """target[i, j] = start(i, j) + the sum over k of a[i, k] b[j, k], in float32. Leading axes are batches.

    With `staged` the sum is made apart and then added, which keeps the rounding errors of a long scan small.
    """
    if isinstance(target, str):
        target = temporary(target, (*a.shape[:-1], b.shape[-2]))
    if staged:
        part = product(f"{target.name}_part", a, b)
        return assign(target, lambda *at: start(*at) + part[at])

    def term(*at: Expr) -> Expr:
        *outer, i, j, k = at
        return a[(*outer, i, k)].astype("float32") * b[(*outer, j, k)].astype("float32")

    return fold(target, a.shape[-1], start, tirx.Add, term, PRODUCT)


def read(source: Buffer, inside: Expr, at: Sequence[Index], otherwise: Expr | int = 0) -> Expr:
    fill = tirx.const(otherwise, source.dtype) if isinstance(otherwise, int) else otherwise
    return T.if_then_else(inside, source[tuple(at)], fill)


def load(name: str, shape: Sequence[Index], source: Buffer, place: Place, transform: Formula | None = None) -> Buffer:
    """A tile of `source`, zero beyond its edges. `transform` applies to each element that is there."""

    def element(*at: Expr) -> Expr:
        inside, where = place(*at)
        value = transform(source[tuple(where)]) if transform else source[tuple(where)]
        return T.if_then_else(inside, value, tirx.const(0, value.ty.dtype))

    dtype = element(*(T.int32(0) for _ in shape)).ty.dtype
    return assign(temporary(name, shape, dtype), element, role=LOAD)


def store(name: str, shape: Sequence[Index], target: Buffer, place: Place, formula: Formula, role: str = STORE) -> None:
    """Write a tile of `target`, up to its edges."""
    with block(name, role, shape) as at:
        inside, where = place(*at)
        with T.If(inside), T.Then():
            T.buffer_store(target, formula(*at), list(where))


def store_rounded(name: str, shape: Sequence[Index], target: Buffer, place: Place, formula: Formula) -> None:
    """As `store`, by way of a tile in the target's dtype."""
    result = rounded(f"{name}_tile", shape, formula, target.dtype)
    store(name, shape, target, place, lambda *at: result[at])


def add_into(name: str, tile: Buffer, target: Buffer, place: Place) -> None:
    """Add a tile to `target`, which other tiles add to as well."""
    store(name, tile.shape, target, place, lambda *at: target[tuple(place(*at)[1])] + tile[at], ADD)
