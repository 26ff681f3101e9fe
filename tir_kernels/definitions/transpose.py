"""Y[i, j] = X[j, i], in batches. Rows of Y that are longer than X is high end in zeros."""

from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import PrimFunc

from tir_kernels.definitions import blocks
from tir_kernels.definitions.blocks import Index, count, let, narrow, sizes, tensor, tiles
from tir_kernels.specs import RowsConfig
from tir_kernels.specs.products import Transpose


def transpose(spec: Transpose, config: RowsConfig) -> PrimFunc:
    *batches, height, length, padded = sizes("P Q M K padded_K")
    M, K, padded_K = narrow(height, length, padded)
    with blocks.kernel("transpose") as builder:
        X = tensor("X", (*batches, length, height), spec.dtype)
        Y = tensor("Y", (*batches, height, padded), spec.dtype)
        with tiles(*narrow(*batches), count(M, config.rows), count(padded_K, config.cols)) as (*batch, m, n):
            top, left = let("top", m * config.rows), let("left", n * config.cols)

            def source(k: Expr, i: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(left + k < K, top + i < M), (*batch, left + k, top + i)

            def target(i: Expr, k: Expr) -> tuple[Expr, Sequence[Index]]:
                return T.And(top + i < M, left + k < padded_K), (*batch, top + i, left + k)

            tile = blocks.load("x", (config.cols, config.rows), X, source)
            blocks.store_rounded("out", (config.rows, config.cols), Y, target, lambda i, k: tile[k, i])
    return builder.get()
