"""Kernels as users might write them, each with its plain formula."""

import torch
import torch.nn.functional as F

from tir_kernels import lang


def sums_of(config, x, w, top, left, change_x=None, change_w=None):
    sums = lang.zeros((config.rows, config.cols))
    with lang.scan(lang.count(x.shape[1], config.depth), sums) as step:
        a = x.load((top, step * config.depth), (config.rows, config.depth))
        b = w.load((left, step * config.depth), (config.cols, config.depth))
        sums.add_product(change_x(a, step) if change_x else a, (change_w(b, step) if change_w else b).T)
    return sums


@lang.kernel(
    "x[*M, K], w[N, K], residual[*M, N], scale[*M]: float32, alpha: float -> y[*M, N], plain[*M, N]: float32",
    lang.gemm_tiling(extra_shared_bytes=lambda config: config.warp_rows * config.outgoing * 2048),
    reference=lambda x, w, residual, scale, alpha: (
        ((alpha * F.linear(x, w) + residual) * scale[..., None]).to(x.dtype),
        F.linear(x.to(scale.dtype), w.to(scale.dtype)),
    ),
)
def residual_gemm(config, x, w, residual, scale, alpha, y, plain):
    (M, N), shape = y.shape, (config.rows, config.cols)
    with lang.grid(lang.count(M, config.rows), lang.count(N, config.cols)) as (m, n):
        top, left = m * config.rows, n * config.cols
        sums = sums_of(config, x, w, top, left)
        y.store((top, left), shape, lambda i, j: (alpha * sums[i, j] + residual[top + i, left + j]) * scale[top + i])
        plain.store((top, left), shape, lambda i, j: sums[i, j])


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@lang.kernel(
    "x[M, K], gain[K], w[K, N] -> y[M, N]", lang.gemm_tiling(), reference=lambda x, gain, w: (rms(x) * gain) @ w
)
def normed_gemm(config, x, gain, w, y):
    """A prologue on the left operand, a statistic of its rows, and a weight that is stored the other way round."""
    (M, K), (_, N), rows, cols, depth = x.shape, w.shape, config.rows, config.cols, config.depth
    with lang.grid(lang.count(M, rows), lang.count(N, cols)) as (m, n):
        sums, squares = lang.zeros((rows, cols)), lang.zeros((rows,))
        with lang.scan(lang.count(K, depth), sums, squares) as step:
            a = x.load((m * rows, step * depth), (rows, depth))
            b = w.load((step * depth, n * cols), (depth, cols))
            part = lang.compute(a.shape, lambda i, k: a[i, k] ** 2).row_sums()
            squares.update(lambda i: squares[i] + part[i])
            sums.add_product(lang.compute(a.shape, lambda i, k: a[i, k] * gain[step * depth + k], x.dtype), b)
        y.store((m * rows, n * cols), (rows, cols), lambda i, j: sums[i, j] * lang.rsqrt(squares[i] / K + 1e-6))


@lang.kernel(
    "x[M, K], codes[N, K]: int8, scale[N] -> y[M, N]",
    lang.gemm_tiling(extra_shared_bytes=lambda config: config.cols * config.depth * 2),
    reference=lambda x, codes, scale: F.linear(x, codes.to(x.dtype)) * scale,
)
def int8_gemm(config, x, codes, scale, y):
    """A right operand that is computed."""
    (M, N), rows, cols = y.shape, config.rows, config.cols
    with lang.grid(lang.count(M, rows), lang.count(N, cols)) as (m, n):
        sums = sums_of(
            config,
            x,
            codes,
            m * rows,
            n * cols,
            None,
            lambda b, _: lang.compute(b.shape, lambda j, k: b[j, k], x.dtype),
        )
        y.store((m * rows, n * cols), (rows, cols), lambda i, j: sums[i, j] * scale[n * cols + j])


@lang.kernel(
    "x[B, L, D], shift: int -> y[B, L, D], top[B, L]: float32",
    lang.row_tiling(32, 32),
    reference=lambda x, shift: (
        rms(x) + F.pad(x, (0, 0, shift, -shift)),
        x.amax(-1).to(torch.promote_types(x.dtype, torch.float32)),
    ),
)
def norm_and_shift(config, x, shift, y, top):
    """Two scans, a store inside one, a batch, and rows above the first."""
    (B, L, D), shape = x.shape, (config.rows, config.cols)
    with lang.grid(B, lang.count(L, config.rows)) as (b, m):
        first, steps = m * config.rows, lang.count(D, config.cols)
        squares, largest = lang.zeros(shape), lang.compute(shape, lambda i, j: -float("inf"))
        with lang.scan(steps, squares, largest) as step:
            tile = x.load((b, first, step * config.cols), shape)
            squares.update(lambda i, j: squares[i, j] + tile[i, j] ** 2)
            largest.update(
                lambda i, j: lang.where(
                    step * config.cols + j < D, lang.maximum(largest[i, j], tile[i, j]), largest[i, j]
                )
            )
        total, peak = squares.row_sums(), largest.row_maxima()
        top.store((b, first), shape[:1], lambda i: peak[i])
        with lang.scan(steps) as step:
            own, above = (x.load((b, row, step * config.cols), shape) for row in (first, first - shift))
            y.store(
                (b, first, step * config.cols),
                shape,
                lambda i, j: own[i, j] * lang.rsqrt(total[i] / D + 1e-6) + above[i, j],
            )


def windows_reference(x, w, starts):
    rows = starts.long()[:, None] + torch.arange(len(w), device=x.device)
    inside = (rows >= 0) & (rows < len(x))
    return torch.einsum("brk,rn->bnk", x[rows.clamp(0, len(x) - 1)] * inside[..., None], w)


@lang.kernel("x[T, D], w[R, N], starts[B]: int64 -> y[B, N, D]", lang.gemm_tiling("N D R"), reference=windows_reference)
def windows_gemm(config, x, w, starts, y):
    """Tiles that start where a tensor says, and a left operand that is stored the other way round."""
    (B, N, D), (R, _), rows, cols, depth = y.shape, w.shape, config.rows, config.cols, config.depth
    with lang.grid(B, lang.count(N, rows), lang.count(D, cols)) as (b, m, n):
        sums = lang.zeros((rows, cols))
        with lang.scan(lang.count(R, depth), sums) as step:
            weights = w.load((step * depth, m * rows), (depth, rows))
            sums.add_product(weights.T, x.load((starts[b] + step * depth, n * cols), (depth, cols)))
        y.store((b, m * rows, n * cols), (rows, cols), lambda i, j: sums[i, j])


def plain_schedule(sch, spec, config):
    steps = lang.steps
    blocks, warps = steps.Blocks(sch), steps.Warps(config.warp_rows, config.warp_cols)
    steps.launch(sch)
    steps.place_buffers(sch, shared=blocks.results)
    for load in blocks.loads:
        steps.copy_in(sch, load, warps)
    for product in blocks.products:
        steps.multiply(sch, product, warps)
    steps.elementwise(sch, blocks.elementwise, warps)
    steps.pipeline(sch, config.stages)


def relu_definition(config, x, w, y):
    with lang.grid(lang.count(y.shape[0], config.rows), lang.count(y.shape[1], config.cols)) as (m, n):
        sums = sums_of(config, x, w, m * config.rows, n * config.cols)
        y.store((m * config.rows, n * config.cols), sums.shape, lambda i, j: lang.relu(sums[i, j]))


RELU = "x[M, K], w[N, K] -> y[M, N]"
scheduled_by_hand = lang.kernel(
    RELU,
    lang.gemm_tiling().with_schedule("sm_80", plain_schedule, rows=64, cols=32, warp_rows=2, warp_cols=1, stages=2),
    reference=lambda x, w: F.linear(x, w).relu(),
    name="scheduled_by_hand",
)(relu_definition)
