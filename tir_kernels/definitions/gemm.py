"""C = epilogue(A B^T), in batches."""

from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Formula, Index, View, count, let, narrow, scan, sizes, tensor, tiles
from tir_kernels.definitions.epilogue import epilogue
from tir_kernels.specs import Gemm, GemmConfig, RowsConfig, SumParts
from tir_kernels.specs.kernel import FLOAT8, VECTOR

Loader = Callable[["Steps", Expr], View]  # loads an operand's tile for this step


class Steps:
    """One part of K, cut into steps. A step has `slices` pieces, each with a sum of its own until the scan ends.

    Where there is more than one slice, they are the leading axis of every tile.
    """

    def __init__(self, config: GemmConfig, K: Expr, part: Index = 0, parts: Index = 1) -> None:
        self.config = config
        self.slices = (config.slices,) if config.slices > 1 else ()
        whole = count(K, config.slices * config.depth)
        self.first = let("first", count(whole, parts) * part) if config.split else 0
        self.count = let("steps", T.min(count(whole, parts), whole - self.first) if config.split else whole)

    def piece(self, step: Expr, lead: Sequence[Expr]) -> Expr:
        """Which piece of `depth` inputs a slice takes in this step."""
        return (self.first + step) * self.config.slices + sum(lead)

    def total(self, sums: Buffer, transposed: bool = False) -> Formula:
        """The sum over the slices, once the scan has ended, as a function of the row and the column."""
        return self.totals(sums, [lambda j: j], transposed)[0]

    def totals(self, sums: Buffer, columns: Sequence[Formula], transposed: bool = False) -> list[Formula]:
        """The same, dealt out into equal parts. Column j of a part is that which its entry in `columns` gives."""
        ended = View(blocks.accumulated(sums), transposed)
        *_, rows, cols = ended.shape

        def part(column: Formula) -> Formula:
            if not self.slices:
                return lambda i, j: ended[i, column(j)]
            total = blocks.temporary("total", (rows, cols // len(columns)))
            blocks.add_up(total, self.config.slices, lambda i, j, s: ended[s, i, column(j)])
            return lambda i, j: total[i, j]

        return [part(column) for column in columns]


def first_row(m: Expr, rows: int, M: Expr, overlap: bool) -> Expr:
    """With `overlap` the last tile ends at the last row, and repeats some rows bit for bit. TMA pads rows slowly."""
    return let("top", T.max(T.min(m * rows, M - rows), 0) if overlap else m * rows)


class Operand:
    """Declares an operand of [batches..., rows, K], perhaps padded with zeros. `transform` applies as it loads."""

    def __init__(
        self,
        name: str,
        batches: Sequence[Expr],
        dtype: str,
        transposed: bool = False,
        alignment: int = VECTOR,
        transform: Formula | None = None,
    ) -> None:
        self.order, self.alignment, self.transform = -1 if transposed else 1, alignment, transform
        self.stands_for = dtype if dtype in FLOAT8 else None
        self.name, self.source = name, tensor(name, (*batches, *sizes(f"{name}_rows {name}_K")[:: self.order]), dtype)

    def tiles(
        self, batch: Sequence[Expr], rows: int, row: Formula, stored_row: Formula | None = None, gathered: bool = False
    ) -> Loader:
        """Gives the function that loads a step's tile, whose row i is the operand's row(i).

        stored_row(index, the tensor's height) says whether there is such a row in memory and which one it is, for
        rows that end early or are `gathered`. If the operand is transposed, those are its steps along K.
        """
        (height, width), order = narrow(*self.source.shape[-2:]), self.order

        def load(steps: Steps, step: Expr) -> View:
            def place(*at: Expr) -> tuple[Expr, Sequence[Index]]:
                i, k = at[-2:][::order]
                down, across = (row(i), steps.piece(step, at[:-2]) * steps.config.depth + k)[::order]
                exists, down = stored_row(down, height) if stored_row else (down < height, down)
                return T.And(*(exists, across < width)[::order]), (*batch, down, across)

            shape = (*steps.slices, *(rows, steps.config.depth)[::order])
            tile = blocks.load(self.name.lower(), shape, self.source, place, self.transform, self.alignment, gathered)
            return View(tile, transposed=order < 0, stands_for=self.stands_for)

        return load


def accumulate(steps: Steps, load_a: Loader, load_b: Loader) -> Buffer:
    """The main loop. Gives each slice's sums."""
    config = steps.config
    sums = blocks.zeros("sums", (*steps.slices, config.rows, config.cols))
    with scan("depth", steps.count, sums) as (step, (new_sums,)):
        blocks.product(new_sums, load_a(steps, step), load_b(steps, step), lambda *at: sums[at], config.staged)
    return sums


def gemm(spec: Gemm, config: GemmConfig, transform: Formula = lambda x: x) -> PrimFunc:
    """`transform` applies to each element of A. With `config.split`, C is float32 parts, still to be summed."""
    parts, outer, inner, height, width = sizes("P X Y M N")
    P, X, Y, M, N = narrow(parts, outer, inner, height, width)
    rows, cols = config.rows, config.cols

    def cast(x: Expr) -> Expr:
        return x.astype(spec.dtype)

    with blocks.kernel("gemm") as builder:
        a_dtype, b_dtype, batches = spec.a_dtype or spec.dtype, spec.b_dtype or spec.dtype, (outer, inner)
        A = Operand("A", batches, a_dtype, spec.a_transposed, spec.a_alignment, lambda x: transform(cast(x)))
        B = Operand("B", batches, b_dtype, spec.b_transposed, spec.b_alignment, cast)
        K = blocks.scalar("K", "int32")
        if config.split:
            C, finish = tensor("Parts", (parts, outer, inner, height, width), "float32"), lambda total, i, j: total
        else:
            C, finish = tensor("C", (outer, inner, height, width), spec.dtype), epilogue(spec, height, width)

        with tiles(*[P] * config.split, X, Y, count(M, rows), count(N, cols)) as (*part, x, y, m, n):
            overlap = config.specialized and not spec.a_transposed  # a stored row is entered only at a whole vector
            top, left = first_row(m, rows, M, overlap), let("left", n * cols)
            steps = Steps(config, K, sum(part), P)
            sums = accumulate(
                steps, A.tiles((x, y), rows, lambda i: top + i), B.tiles((x, y), cols, lambda j: left + j)
            )

            def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(top + i < M, left + j < N), (*part, x, y, top + i, left + j)

            total = steps.total(sums)
            blocks.store_rounded("out", (rows, cols), C, place, lambda i, j: finish(total(i, j), top + i, left + j))
    return builder.get()


def sum_parts(spec: SumParts, config: RowsConfig) -> PrimFunc:
    """C = epilogue(the sum of the parts), in a fixed order, so that a split product repeats bit for bit."""
    parts, height, width = sizes("P M N")
    P, M, N = narrow(parts, height, width)
    shape = config.rows, config.cols
    with blocks.kernel("sum_parts") as builder:
        Parts, C = tensor("Parts", (parts, height, width), "float32"), tensor("C", (height, width), spec.dtype)
        finish = epilogue(spec, height, width)
        with tiles(count(M, config.rows), count(N, config.cols)) as (m, n):
            top, left = let("top", m * config.rows), let("left", n * config.cols)

            def place(i: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(top + i < M, left + j < N), (top + i, left + j)

            def term(p: Expr, i: Expr, j: Expr) -> Expr:
                inside, at = place(i, j)
                return blocks.read(Parts, tirx.all(inside, p < P), (p, *at))

            sums = blocks.zeros("sums", shape)
            with scan("parts", count(P, config.parts), sums) as (step, (new_sums,)):
                first = step * config.parts
                blocks.add_up(new_sums, config.parts, lambda i, j, p: term(first + p, i, j), lambda i, j: sums[i, j])
            blocks.store_rounded("out", shape, C, place, lambda i, j: finish(sums[i, j], top + i, left + j))
    return builder.get()
