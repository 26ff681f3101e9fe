"""Shared memory as the asynchronous instructions name it: 32-bit addresses, and wgmma's descriptors."""

from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, Stmt

from tir_kernels.intrinsics.wgmma import DESCRIPTOR
from tir_kernels.lowering.ir import is_extern, item_bytes, rewrite, sequence, shape_of, unsigned
from tir_kernels.lowering.launch import Launch
from tir_kernels.lowering.shared import Pool, panel_of

ADDRESS = "tk_address"
SWIZZLES = {128: 1, 64: 2, 32: 3}  # a descriptor's code for a panel of so many bytes


def address(element: TensorLoad) -> Expr:
    """The element's 32-bit shared address. Its row must be a multiple of 8, since the swizzle moves all others."""
    return tirx.call_pure_extern("uint32", ADDRESS, T.address_of(element))


def resolve(body: Stmt, launch: Launch, pool: Pool) -> Stmt:
    base, simplify = Var("base", "uint32"), launch.analyzer(body).simplify

    def offset(element: TensorLoad, unit: int) -> Expr:
        tile, (*lead, row, col) = element.source, element.indices
        (*outer, rows, cols), item, plane = shape_of(tile), item_bytes(tile), tirx.const(0, "int32")
        for index, size in zip(lead, outer, strict=True):
            plane = plane * size + index
        panel = panel_of(tile) or cols
        within = simplify(((col // panel * rows + row) * panel + col % panel) * item // unit)
        return unsigned(plane * (rows * cols * item // unit) + within + pool.spans[tile].start // unit)

    def descriptor(element: TensorLoad) -> Expr:
        """In units of 16 bytes: the start, the step from panel to panel, and the step from eight rows to the next."""
        tile = element.source
        width = (panel_of(tile) or 0) * item_bytes(tile)
        start = (base >> T.uint32(4)) & T.uint32(0x3FFF)  # in a cluster, higher bits hold the block's rank
        low = start + offset(element, 16) + T.uint32(shape_of(tile)[-2] * width // 16 << 16)
        return low.astype("uint64") | T.uint64(8 * width // 16 << 32) | T.uint64(SWIZZLES[width]) << T.uint64(62)

    def fill(call: Call) -> Expr:
        if is_extern(call, ADDRESS):
            return base + offset(call.args[1].args[0], 1)
        return descriptor(call.args[1].args[0]) if is_extern(call, DESCRIPTOR) else call

    start = Bind(base, unsigned(T.cuda.cvta_generic_to_shared(pool.memory.data)))
    return sequence([start, rewrite(body, Call, fill)])
