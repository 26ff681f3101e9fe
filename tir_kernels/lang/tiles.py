"""Tiles and tensors as a user's definition sees them: `definitions.blocks`, with every use checked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx
from tvm.ir import Expr, Range, TensorLoad
from tvm.script.ir_builder import tirx as T
from tvm.sym import Analyzer
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Index, View
from tir_kernels.lang.elements import Whole, element, is_condition, truth, widened
from tir_kernels.lowering.ir import find
from tir_kernels.specs import BYTES
from tir_kernels.specs.kernel import FLOATS, VECTOR

LONGEST = 2**29  # of a tensor's dimension, as the operators check
LARGEST_TILE = 2**16  # elements: a multiprocessor has no more registers


@dataclass(eq=False)
class Scope:
    """The grid, or one scan."""

    state: Sequence["Tile"] = ()


@dataclass
class Trace:
    """What is known while one definition runs."""

    staged: bool
    analyzer: Analyzer = field(default_factory=Analyzer)  # knows the range of every index
    scopes: list[Scope] = field(default_factory=list)  # those that are open, the innermost last
    grids: int = 0
    in_formula: bool = False

    def index(self, var: Expr, extent: int) -> None:
        self.analyzer.bind(var, Range.from_min_extent(0, extent), allow_override=True)

    def check_statement(self) -> None:
        if not self.scopes:
            raise ValueError("tiles exist only inside `with lang.grid(...)`")
        if self.in_formula:
            raise ValueError("a formula gives one element, and cannot make, load or store a tile: do that before it")

    def formula(self, shape: Sequence[int], formula: Formula) -> Formula:
        """The same function. Inside it, the indices of a tile of this shape are known to be in range."""
        if not callable(formula):
            raise ValueError("a formula is a function of the indices, such as lambda i, j: tile[i, j]")

        def traced(*at: Expr) -> Expr:
            for var, extent in zip(at, shape, strict=True):
                self.index(var, extent)
            self.in_formula = True
            try:
                return element(formula(*at))
            finally:
                self.in_formula = False

        return traced


TRACE: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    if (trace := TRACE.get(None)) is None:
        raise ValueError("this belongs in a kernel's definition, a function under @lang.kernel")
    return trace


def tile_shape(shape: Sequence[int]) -> tuple[int, ...]:
    current().check_statement()
    sizes = tuple(shape) if isinstance(shape, tuple | list) else ()
    if len(sizes) not in (1, 2) or not all(type(size) is int and size > 0 and size % 16 == 0 for size in sizes):
        raise ValueError(f"a tile has the shape {shape}; it must be one or two Python integers, multiples of 16")
    if sizes[0] * (sizes[1] if sizes[1:] else 1) > LARGEST_TILE:
        raise ValueError(f"a tile has the shape {shape}; it may have at most {LARGEST_TILE} elements")
    return sizes


def as_read(stored: Expr, is_bool: bool) -> Expr:
    """A bool is stored as a byte, and read as a condition, so that ~ negates it."""
    return truth(stored) if is_bool else widened(stored)


def indices(what: str, at: Any, rank: int) -> tuple[Expr, ...]:
    at = at if isinstance(at, tuple | list) else (at,)
    if len(at) != rank or not all(isinstance(index, int | Expr) for index in at):
        raise ValueError(f"{what} takes {rank} indices, each one integer, and is given {at}")
    result = tuple(widened(index) if is_condition(index) else index for index in map(element, at))
    if not all("int" in str(index.ty.dtype) for index in result):
        raise ValueError(f"{what} is given the indices {at}; they must be integers: divide with //")
    # Clamped first, so that a huge int64 does not wrap round into the tensor.
    return tuple(x if x.ty.dtype == "int32" else T.max(T.min(x, LONGEST), -LONGEST).astype("int32") for x in result)


def check_uniform(what: str, values: Sequence[Expr]) -> None:
    """All threads have to agree on these, and on Hopper the one that loads holds no tile."""
    if any(not load.source.strides for load in find(list(values), TensorLoad)):  # only arguments have strides
        raise ValueError(f"{what} is read from a tile; it may depend only on sizes, indices and elements of tensors")


class Tile(Whole):
    """Values that one thread block holds: [rows, cols], or [rows]. `tile[i, j]` is an element, inside a formula."""

    def __init__(
        self, buffer: Buffer, transposed: bool = False, scope: Scope | None = None, is_bool: bool = False
    ) -> None:
        self.buffer, self.transposed, self.scope = buffer, transposed, scope or current().scopes[-1]
        self.is_bool = is_bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.buffer.shape))[:: -1 if self.transposed else 1]

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    @property
    def T(self) -> "Tile":
        """The tile seen transposed. Nothing moves."""
        return Tile(self.buffer, not self.transposed, self.scope, self.is_bool)

    def check_alive(self) -> None:
        if self.scope not in current().scopes:
            raise ValueError("a tile that was made inside a scan is used after it: carry it as the scan's state")

    def __getitem__(self, at: Any) -> Expr:
        self.check_alive()
        at, prove = indices(f"a tile of shape {self.shape}", at, len(self.shape)), current().analyzer.can_prove
        if not all(prove(index >= 0) and prove(index < size) for index, size in zip(at, self.shape, strict=True)):
            raise ValueError(f"a tile of shape {self.shape} is read at an index that may lie outside it")
        return as_read(self.buffer[at[:: -1 if self.transposed else 1]], self.is_bool)

    def replace_by(self, buffer: Buffer) -> None:
        scopes = current().scopes
        if self.transposed or any(self not in scope.state for scope in scopes[scopes.index(self.scope) + 1 :]):
            raise ValueError(
                "a tile is changed through its transpose"
                if self.transposed
                else "a tile is changed inside a scan that does not carry it: write lang.scan(steps, tile)"
            )
        self.buffer = buffer

    def update(self, formula: Formula) -> None:
        """tile[i, j] = formula(i, j), which may read the old values."""
        self.check_alive()
        self.replace_by(compute(self.shape, formula, self.dtype).buffer)

    def add_product(self, a: "Tile", b: "Tile") -> None:
        """tile += a @ b, on the tensor cores."""
        self.check_alive()
        if (shape := product_shape(a, b)) != self.shape or self.dtype != "float32":
            raise ValueError(f"a product of shape {shape} is added to a {self.dtype} tile of shape {self.shape}")
        sums = self.buffer
        self.replace_by(multiplied(a, b, lambda *at: sums[at], current().staged))

    def row_sums(self) -> "Tile":
        return self.reduced(tirx.Add, blocks.f32(0))

    def row_maxima(self) -> "Tile":
        return self.reduced(T.max, blocks.f32("-inf"))

    def reduced(self, combine: Formula, start: Expr) -> "Tile":
        if len(self.shape) != 2:
            raise ValueError(f"a tile of shape {self.shape} has no rows to reduce")
        # The shuffles take a tile in registers, in float32, and the right way round.
        terms = compute(self.shape, lambda i, j: self[i, j]).buffer
        result = blocks.temporary("reduced", self.shape[:1])
        return Tile(blocks.fold(result, self.shape[1], lambda i: start, combine, lambda i, j: terms[i, j]))


def product_shape(a: Tile, b: Tile) -> tuple[int, int]:
    current().check_statement()
    if not (isinstance(a, Tile) and isinstance(b, Tile)):
        raise ValueError("a product takes two tiles: load them from the tensors first")
    a.check_alive()
    b.check_alive()
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"tiles of shapes {a.shape} and {b.shape} cannot be multiplied: is a .T missing?")
    if a.dtype != b.dtype or a.dtype not in FLOATS:
        raise ValueError(f"a {a.dtype} tile is multiplied by a {b.dtype} one; both must have one floating dtype")
    return a.shape[0], b.shape[1]


def multiplied(a: Tile, b: Tile, start: Formula, staged: bool) -> Buffer:
    return blocks.product("sums", View(a.buffer, a.transposed), View(b.buffer, not b.transposed), start, staged)


def product(a: Tile, b: Tile) -> Tile:
    """a @ b, in float32, on the tensor cores."""
    product_shape(a, b)
    return Tile(multiplied(a, b, blocks.zero, staged=False))


def compute(shape: Sequence[int], formula: Formula, dtype: str = "float32") -> Tile:
    """A new tile whose elements are formula(i, j), or formula(i), rounded to `dtype`."""
    if dtype not in BYTES or dtype == "bool":
        raise ValueError(f"dtype is {dtype!r}; it must be the name of one, such as 'float32' or a tensor's .dtype")
    shape = tile_shape(shape)
    return Tile(blocks.compute("values", shape, current().formula(shape, formula), dtype))


def zeros(shape: Sequence[int]) -> Tile:
    """A new float32 tile of zeros."""
    return Tile(blocks.zeros("sums", tile_shape(shape)))


def count(size: Index, tile: int) -> Expr:
    """How many tiles of this length cover `size`."""
    return blocks.count(size, tile)


@contextmanager
def grid(*counts: Index) -> Iterator[Any]:
    """So many thread blocks along each axis, each of which runs the body. Gives a block's index along each."""
    trace = current()
    if trace.grids or not counts:
        raise ValueError("a definition has one `lang.grid`, of at least one axis")
    trace.grids += 1
    with blocks.tiles(*counts) as at:
        for var in at:
            trace.index(var, LONGEST)
        trace.scopes.append(Scope())
        yield at if len(at) > 1 else at[0]
        trace.scopes.pop()


@contextmanager
def scan(steps: Index, *state: Tile) -> Iterator[Expr]:
    """A main loop: the body runs for each of so many steps, and may change the tiles of `state`. Gives the step."""
    trace = current()
    trace.check_statement()
    for tile in state:
        if not isinstance(tile, Tile) or tile.transposed or state.count(tile) > 1:
            raise ValueError("after its number of steps, a scan takes the tiles that it changes, each once")
        tile.update(lambda *at, tile=tile: tile[at])  # the loop writes over its state, which a transpose may share
    (steps,) = indices("a scan's number of steps", steps, 1)
    check_uniform("a scan's number of steps", [steps])
    carried = [tile.buffer for tile in state]
    with blocks.scan("step", blocks.let("steps", T.max(steps, 0)), *carried) as (step, successors):
        trace.index(step, LONGEST)
        trace.scopes.append(Scope(state))
        yield step
        trace.scopes.pop()
        for tile, successor, old in zip(state, successors, carried, strict=True):
            blocks.assign(successor, lambda *at, last=tile.buffer: last[at])
            tile.buffer = old


class Tensor(Whole):
    """An argument in global memory. `tensor[i, j]` is an element of an input, or 0 beyond its edges."""

    def __init__(self, name: str, buffer: Buffer, shape: Sequence[Expr], is_output: bool, is_bool: bool) -> None:
        self.name, self.buffer, self.shape, self.is_output = name, buffer, tuple(shape), is_output
        self.is_bool, self.is_stored = is_bool, False

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    def check_input(self) -> None:
        if self.is_output:
            raise ValueError(f"{self.name} is an output, and cannot be read")

    def inside(self, at: Sequence[Expr], corner: Sequence[Expr]) -> Expr:
        """The rows' test comes first, as the lowering expects. One that is known to hold would only cost time."""
        order = sorted(range(len(at)), key=lambda axis: axis < len(at) - 2)
        tests = [at[axis] < blocks.narrow(self.buffer.shape[axis])[0] for axis in order]
        tests += [at[axis] >= 0 for axis in order if not current().analyzer.can_prove(corner[axis] >= 0)]
        return tirx.all(*tests)

    def place(self, corner: Any, shape: tuple[int, ...]) -> blocks.Place:
        corner = indices(f"a corner in {self.name}", corner, len(self.shape))
        if len(shape) > len(corner):
            raise ValueError(f"{self.name} has one dimension, and the tile has the shape {shape}")
        unit = VECTOR // BYTES[self.dtype]
        if len(shape) == 2 and not current().analyzer.can_prove_equal(corner[-1] % unit, 0):
            raise ValueError(
                f"a tile of {self.name} starts at a column that may not be a multiple of {unit}. Tiles move in vectors "
                f"of {VECTOR} bytes: start at such a multiple, or read single elements with {self.name}[i, j]"
            )
        check_uniform(f"a corner in {self.name}", corner)

        def place(*within: Expr) -> tuple[Expr, Sequence[Index]]:
            lead = len(corner) - len(within)
            at = [*corner[:lead], *(start + offset for start, offset in zip(corner[lead:], within, strict=True))]
            return self.inside(at, corner), at

        return place

    def __getitem__(self, at: Any) -> Expr:
        self.check_input()
        if not current().scopes:
            raise ValueError(f"{self.name} is read outside `lang.grid`, where only sizes and scalars are known")
        at = indices(self.name, at, len(self.shape))
        return as_read(blocks.read(self.buffer, self.inside(at, at), at), self.is_bool)

    def load(self, corner: Any, shape: Sequence[int]) -> Tile:
        """The tile of the last two dimensions that starts at `corner`, with zeros beyond the edges."""
        self.check_input()
        if len(shape := tile_shape(shape)) != 2:
            raise ValueError(f"a load takes rows and columns: read single elements with {self.name}[i]")
        loaded = blocks.load(f"{self.name}_tile", shape, self.buffer, self.place(corner, shape))
        return Tile(loaded, is_bool=self.is_bool)

    def store(self, corner: Any, shape: Sequence[int], formula: Formula) -> None:
        """Writes formula(i, j), rounded, at `corner` + (i, j), up to the edges. One index does the last dimension."""
        if not self.is_output:
            raise ValueError(f"{self.name} is an input, and cannot be written")
        shape = tile_shape(shape)
        place, traced = self.place(corner, shape), current().formula(shape, formula)
        value = (lambda *at: truth(traced(*at))) if self.is_bool else traced
        if len(shape) == 2:
            blocks.store_rounded(f"{self.name}_store", shape, self.buffer, place, value)
        else:
            blocks.store(f"{self.name}_store", shape, self.buffer, place, lambda i: value(i).astype(self.dtype))
        self.is_stored = True
