"""To the experts and back. A *choice* is one of a token's k experts; the ids of all choices lie in one flat tensor."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.sequences import clamp, integers
from tir_kernels.definitions.blocks import Index, add_up, compute, count, f32, let, narrow, scalar, sizes, tensor
from tir_kernels.definitions.groups import names_an_expert
from tir_kernels.specs import RowsConfig
from tir_kernels.specs.experts import Combine, Route

RUN = 32  # threads whose counts are added up together: see `first_rows`


def route(spec: Route, config: RowsConfig) -> PrimFunc:
    """A counting sort. It gives each choice its row (Rows), each row its token (Tokens), and the groups' Offsets.

    A thread block for each expert reads all ids twice: to count, and to place its own. Each thread counts for itself,
    so there are no atomics, and the same ids always give the same order. Ids that name no expert go last.
    """
    shape, (length, experts) = (1, config.cols), sizes("P E")
    (P, E), batch = narrow(length, experts), (*shape, config.parts)  # a thread reads `parts` ids at once
    with blocks.kernel("route") as builder:
        Ids, choices = tensor("Ids", (length,), spec.ids), scalar("choices", "int32")
        Offsets = integers("Offsets", (experts,))
        Rows, Tokens = (tensor(name, (length,), "int32") for name in ("Rows", "Tokens"))
        steps = count(P, config.cols * config.parts)

        def choice(step: Expr, j: Expr, part: Expr) -> Expr:
            return (step * config.parts + part) * config.cols + j

        def groups_in(step: Expr) -> Buffer:
            """Past the last choice, a group that no thread block has. Only the last step has to test for that."""
            is_whole = step < T.truncdiv(P, config.cols * config.parts)

            def exists(*at: Expr) -> Expr:
                return T.Or(T.likely(is_whole), choice(step, *at) < P)

            def group(*at: Expr) -> Expr:
                unsigned = f"u{spec.ids}"  # so that a negative id counts as a large one
                named = T.min(ids[at].astype(unsigned), E.astype(unsigned)).astype("int32")
                return tirx.Select(exists(*at[1:]), named, E + 1)

            ids = compute("ids", batch, lambda _, *at: blocks.read(Ids, exists(*at), (choice(step, *at),)), spec.ids)
            return compute("groups", batch, group, "int32")

        def tally(target: Buffer, extent: int, start: blocks.Formula, counts: blocks.Formula) -> Buffer:
            return add_up(target, extent, lambda *at: counts(*at).astype("int32"), start)

        with blocks.tiles(E + 1) as (e,):
            earlier, own = (compute(name, shape, lambda *at: T.int32(0), "int32") for name in ("earlier", "own"))
            with blocks.scan("count", steps, earlier, own) as (step, (new_earlier, new_own)):
                groups = groups_in(step)
                tally(new_earlier, config.parts, lambda *at: earlier[at], lambda *at: groups[at] < e)
                tally(new_own, config.parts, lambda *at: own[at], lambda *at: groups[at] == e)

            first = first_rows(earlier, own)
            last_thread = config.cols - 1
            blocks.store(
                "end",
                shape,
                Offsets,
                lambda i, j: (T.And(j == last_thread, e < E), (e,)),
                lambda *at: first[at] + own[at],
            )

            free = compute("free", shape, lambda *at: first[at], "int32")
            with blocks.scan("place", steps, free) as (step, (new_free,)):
                found = groups_in(step)
                rows = tally(
                    blocks.temporary("rows", batch, "int32"),
                    config.parts,
                    lambda i, j, part: free[i, j],
                    lambda i, j, part, other: T.And(other < part, found[i, j, other] == e),
                )
                blocks.store(
                    "row", batch, Rows, lambda *at: (found[at] == e, (choice(step, *at[1:]),)), lambda *at: rows[at]
                )
                blocks.store(
                    "token",
                    batch,
                    Tokens,
                    lambda *at: (found[at] == e, (rows[at],)),
                    lambda _, *at: T.truncdiv(choice(step, *at), choices),
                )
                tally(new_free, config.parts, lambda *at: free[at], lambda *at: found[at] == e)
    return builder.get()


def first_rows(earlier: Buffer, own: Buffer) -> Buffer:
    """Each thread's first row follows the rows of all earlier groups, and those of its own group's earlier threads.

    It adds up the counts of its run of threads, and then the runs' totals. If each thread added up every other's
    counts, 512 threads would take as long over that as over 30,000 ids.
    """
    shape, runs = own.shape, int(own.shape[1]) // RUN

    def sum_over(name: str, extent: int, term: blocks.Formula) -> Buffer:
        return add_up(blocks.temporary(name, shape, "int32"), extent, term, lambda *at: T.int32(0))

    earlier, own = blocks.accumulated(earlier), blocks.accumulated(own)
    in_run = sum_over("in_run", RUN, lambda i, j, n: tirx.Select(n < j % RUN, own[i, j // RUN * RUN + n], 0))
    run_earlier = sum_over("run_earlier", RUN, lambda i, j, n: earlier[i, j // RUN * RUN + n])
    run_own = sum_over("run_own", RUN, lambda i, j, n: own[i, j // RUN * RUN + n])
    run_earlier, run_own = blocks.accumulated(run_earlier), blocks.accumulated(run_own)

    def before(i: Expr, j: Expr, run: Expr) -> Expr:
        return run_earlier[i, run * RUN] + tirx.Select(run < j // RUN, run_own[i, run * RUN], 0)

    return add_up(blocks.temporary("first", shape, "int32"), runs, before, lambda *at: in_run[at])


def combine(spec: Combine, config: RowsConfig) -> PrimFunc:
    """Out[t] = the sum over token t's choices of weight * Y[row], in float32 and in the order of the choices.

    The grouped products write 0 to the row of an id that names no expert. Its weight is not used, and may be NaN.
    """
    tokens, width, length = sizes("T N P")
    (N, P), shape = narrow(width, length), (1, config.cols)
    with blocks.kernel("combine") as builder:
        Y, Out = tensor("Y", (length, *sizes("padded")), spec.dtype), tensor("Out", (tokens, width), spec.dtype)
        Rows, choices = integers("Rows", (length,)) if spec.sorted else None, scalar("choices", "int32")
        if spec.weights:
            Ids, E = tensor("Ids", (length,), spec.ids, dense_rows=False), scalar("experts", "int32")
            Weights = tensor("Weights", (length,), spec.weights, dense_rows=False)
        with blocks.tiles(*narrow(tokens), count(N, config.cols)) as (t, n):
            left, sums = let("left", n * config.cols), blocks.zeros("sums", shape)
            with blocks.scan("choices", count(choices, config.parts), sums) as (step, (new_sums,)):

                def choice(part: Expr) -> Expr:
                    return t * choices + T.min(step * config.parts + part, choices - 1)

                def place(part: Expr, j: Expr) -> tuple[Expr, Sequence[Index]]:
                    row = choice(part) if Rows is None else clamp(Rows[choice(part)], 0, P - 1)
                    return T.And(step * config.parts + part < choices, left + j < N), (row, left + j)

                def weight(_: Expr, part: Expr) -> Expr:
                    if not spec.weights:
                        return f32(1)
                    counts = T.And(step * config.parts + part < choices, names_an_expert(Ids[choice(part)], E))
                    return tirx.Select(counts, Weights[choice(part)].astype("float32"), f32(0))

                y, weights = (
                    blocks.load("y", (config.parts, config.cols), Y, place),
                    compute("weights", (1, config.parts), weight),
                )
                add_up(
                    new_sums,
                    config.parts,
                    lambda i, j, p: y[p, j].astype("float32") * weights[i, p],
                    lambda *at: sums[at],
                )
            blocks.store_rounded("out", shape, Out, lambda i, j: (left + j < N, (t, left + j)), lambda *at: sums[at])
    return builder.get()
