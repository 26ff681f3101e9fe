"""The small kernels that make a block mask's lists."""

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.mods import mask_alone
from tir_kernels.definitions.attention.sequences import Rows, integers
from tir_kernels.definitions.attention.split import sum_of
from tir_kernels.definitions.blocks import add_up, compute, count, let, narrow, scalar, scan, sizes, tensor
from tir_kernels.definitions.ranges import Range, Ranges
from tir_kernels.specs import ClassifyBlocks, ClassifyMask, RowsConfig, SortBlocks
from tir_kernels.specs.attention import KEY, QUERY


def classify_blocks(spec: ClassifyBlocks, config: RowsConfig) -> PrimFunc:
    """A thread block counts the visible scores of one block, and sets Partial and Full to 0 or 1.

    As in PyTorch, a block that passes the last query or key is never full. A block that the ranges of its positions
    decide, as they do all of a causal mask but its diagonal, is not looked at.
    """
    shape, cols, depth = sizes("B H lines blocks"), config.cols, config.parts
    with blocks.kernel("classify_blocks") as builder:
        Partial, Full = integers("Partial", shape), integers("Full", shape)
        L, S, height, width = (scalar(name, "int32") for name in ("L", "S", "query_block", "key_block"))
        mask = mask_alone(spec.mask_mod)
        with blocks.tiles(*narrow(*shape)) as (b, h, row, col):
            top, left = let("top", row * height), let("left", col * width)
            queries, keys = let("queries", T.min(height, L - top)), let("keys", T.min(width, S - left))
            extents = {QUERY: Range(top, top + queries - 1), KEY: Range(left, left + keys - 1)}
            ends = Ranges(mask, (None, b, h, top, left), extents).of(mask.expression.outputs[0])
            assert ends is not None
            is_open = let("is_open", T.And(ends.high, T.Not(ends.low)))
            seen = compute("seen", (1, cols), lambda _, j: T.int64(0), "int64")
            with (
                scan("keys", let("strips", tirx.Select(is_open, count(keys, cols), 0))) as (m, _),
                scan("queries", count(queries, depth), seen) as (n, (new_seen,)),
            ):

                def visible(_: Expr, j: Expr, i: Expr) -> Expr:
                    i, j = n * depth + i, m * cols + j
                    return tirx.all(i < queries, j < keys, mask(None, b, h, top + i, left + j)).astype("int32")

                some = add_up(blocks.temporary("some", (1, cols), "int32"), depth, visible, lambda *at: T.int32(0))
                blocks.assign(new_seen, lambda *at: seen[at] + some[at].astype("int64"))
            counted = sum_of(seen, lambda *at: T.int64(0))
            total = tirx.Select(ends.low, queries.astype("int64") * keys.astype("int64"), counted[0])
            is_full = tirx.EQ(total, height.astype("int64") * width.astype("int64"))
            store_kind(Partial, Full, (b, h, row, col), total > 0, is_full)
    return builder.get()


def classify_mask(spec: ClassifyMask, config: RowsConfig) -> PrimFunc:
    """As `classify_blocks`, for a dense mask within the band low <= key - query <= high.

    A formula would read the mask byte by byte, and its addresses would take four times as long as the memory. Here a
    block is loaded as one tile. The band only rules out whole blocks, since attention applies it in full ones too.
    """
    shape, size = sizes("B H lines blocks"), config.cols
    with blocks.kernel("classify_mask") as builder:
        Partial, Full = integers("Partial", shape), integers("Full", shape)
        Mask = tensor("Mask", sizes("mask_B mask_H L mask_width"), "uint8")
        low, high, (L,) = scalar("low", "int32"), scalar("high", "int32"), narrow(Mask.shape[2])
        with blocks.tiles(*narrow(*shape)) as (b, h, row, col):
            top, left = let("top", row * size), let("left", col * size)
            is_in_band = let("is_in_band", T.And(low < left - top + size, left - top - size < high))
            queries = Rows(size, lambda i: (T.And(is_in_band, top + i < L), (b, h, top + i)))
            mask, seen = queries.load("mask", Mask, size, left), blocks.temporary("seen", (1, size), "int32")
            add_up(seen, size, lambda _, j, i: tirx.NE(mask[i, j], T.uint8(0)).astype("int32"), lambda *at: T.int32(0))
            total = sum_of(seen, lambda *at: T.int32(0))[0]
            store_kind(Partial, Full, (b, h, row, col), total > 0, tirx.EQ(total, size * size))
    return builder.get()


def store_kind(Partial: Buffer, Full: Buffer, at: tuple[Expr, ...], is_seen: Expr, is_full: Expr) -> None:
    for target, value in ((Full, is_full), (Partial, T.And(is_seen, T.Not(is_full)))):
        blocks.store("kind", (1,), target, lambda _: (True, at), lambda _: value.astype("int32"))  # noqa: B023


def sort_blocks(spec: SortBlocks, config: RowsConfig) -> PrimFunc:
    """Along the last dimension: the stable descending order of First + Second, and the sum of First.

    A thread finds its entry's rank by counting those that go before it. That is quadratic, but takes one short kernel
    with no barrier, and for thousands of blocks it is still nothing beside attending to them.
    """
    shape, cols, depth = sizes("B H lines blocks"), config.cols, config.parts
    B, H, lines, N = narrow(*shape)
    with blocks.kernel("sort_blocks") as builder:
        First, Second, Order = (integers(name, shape) for name in ("First", "Second", "Order"))
        Totals = integers("Totals", shape[:3])
        with blocks.tiles(B, H, lines, count(N, cols)) as (*at, t):

            def weight(n: Expr) -> Expr:
                return sum((each[(*at, T.min(n, N - 1))].astype("int64") for each in (First, Second)), T.int64(0))

            own = compute("own", (1, cols), lambda _, j: weight(t * cols + j), "int64")
            rank = compute("rank", (1, cols), lambda *_: T.int32(0), "int32")
            total = compute("total", (1, cols), lambda *_: T.uint32(0), "uint32")  # a user's counts may be anything
            with scan("entries", count(N, depth), rank, total) as (step, (new_rank, new_total)):

                def goes_before(i: Expr, j: Expr, n: Expr) -> Expr:
                    n = step * depth + n
                    return T.And(n < N, weight(n) + (n < t * cols + j).astype("int64") > own[i, j]).astype("int32")

                def term(i: Expr, j: Expr, n: Expr) -> Expr:
                    n = step * depth + n
                    return tirx.Select(n < N, First[(*at, T.min(n, N - 1))], 0).astype("uint32")

                add_up(new_rank, depth, goes_before, lambda i, j: rank[i, j])
                add_up(new_total, depth, term, lambda i, j: total[i, j])
            place = lambda i, j: (t * cols + j < N, (*at, rank[i, j]))  # noqa: E731
            blocks.store("order", (1, cols), Order, place, lambda i, j: t * cols + j)
            by_first_thread = lambda i, j: (t * cols + j < 1, at)  # noqa: E731
            blocks.store("total", (1, cols), Totals, by_first_thread, lambda i, j: total[i, j].astype("int32"))
    return builder.get()
