"""Inner products over a head that is too wide for one tile."""

from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.sequences import Rows

Side = tuple[Rows, Buffer]  # some rows, and the tensor that they are in


def chunked_product(name: str, a: Side | Buffer, b: Side, chunk: int, staged: bool) -> Buffer:
    """Each row of `a` times each row of `b`, `chunk` columns at a time. `a` may be a tile that is loaded already."""
    rows, source = b
    sums = blocks.zeros(name, (a[0].count if isinstance(a, tuple) else a.shape[0], rows.count))
    chunks = blocks.count(T.Cast("int32", source.shape[-1]), chunk)
    with blocks.scan(f"{name}_chunks", chunks, sums) as (c, (new_sums,)):
        right = rows.load(f"{name}_right", source, chunk, c * chunk)
        if isinstance(a, tuple):
            left = a[0].load(f"{name}_left", a[1], chunk, c * chunk)
        else:
            left = blocks.compute(f"{name}_left", (a.shape[0], chunk), lambda i, d: a[i, c * chunk + d], a.dtype)
        blocks.product(new_sums, left, right, lambda i, j: sums[i, j], staged)
    return sums
