"""A guarded copy between a tensor and a shared tile, as boxes for TMA. The hardware then keeps to the edges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.ir import Expr, Range, TensorLoad, Var
from tvm.script import tirx as T
from tvm.tirx import Bind, Buffer, Stmt
from tvm_ffi import structural_equal

from tir_kernels.lowering.hopper.program import Code
from tir_kernels.lowering.ir import conjuncts, item_bytes, mentions, rewrite, substitute
from tir_kernels.lowering.launch import Launch

SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes of a panel's row
FAR = 2**30  # beyond any position
L2_LINES = 2  # CUtensorMapL2promotion: fetch whole lines of 128 bytes
TFLOAT32 = 11  # CUtensorMapDataType


@dataclass(frozen=True)
class Axis:
    size: Expr | int
    stride: Expr  # in bytes
    start: Expr | int


@dataclass(frozen=True)
class Box:
    rows: int
    cols: int
    swizzle: int  # the bytes of a row, if they are swizzled
    to_tf32: bool = False  # a load rounds its float32 elements


class TensorMaps:
    """The host encodes one for each tensor and shape of box."""

    def __init__(self, launch: Launch, body: Stmt) -> None:
        self.launch, self.analyzer = launch, launch.analyzer(body)
        self.known: dict[tuple[Buffer, Box], Var] = {}

    def prefetch(self) -> Code:
        return [T.ptx.prefetch.tensormap(T.address_of(handle)) for handle in self.known.values()]

    def index_below(self, extent: int) -> Var:
        """A new variable for a row or a column of a box."""
        index = Var("index", "int32")
        self.analyzer.bind(index, Range.from_min_extent(0, extent))
        return index

    def longest_run(self, element: TensorLoad, i: Var, j: Var, box: Box, shortest: int) -> Box:
        """The box with its rows halved until they are evenly spaced, or else with the `shortest` run of them."""
        while box.rows > shortest:
            row, col = self.index_below(box.rows), self.index_below(box.cols)
            if self.is_box(substitute(element, {i: row, j: col}), row, col):
                break
            box = replace(box, rows=box.rows // 2 if box.rows % (2 * shortest) == 0 else shortest)
        return box

    def is_box(self, element: TensorLoad, i: Var, j: Var) -> bool:
        """Whether i and j step along the tensor's last two axes, and move nothing else."""
        *outer, row, col = map(self.simplified, element.indices)
        return not any(mentions(self.analyzer.simplify(index), {i, j}) for index in (row - i, col - j, *outer))

    def simplified(self, index: Expr) -> Expr:
        """Only its divisions by constants: the rest keeps the form in which the definition's guards have it too."""
        return rewrite(index, (tirx.FloorDiv, tirx.FloorMod), self.analyzer.simplify)

    def operands(self, element: TensorLoad, inside: Expr, i: Var, j: Var, box: Box) -> list[Expr]:
        """The map, and the coordinates of `element`, which is (i, j) of a tile and exists if `inside`."""
        tensor = element.source
        if not self.is_box(element, i, j):
            raise ValueError(f"{element} is no box of its tensor")
        axes = [self.axis(tensor, n, self.simplified(index)) for n, index in enumerate(element.indices)]
        if others := [test for test in conjuncts(inside) if not any(self.is_edge(test, axis) for axis in axes)]:
            (end,) = others
            axes = self.cut_short(axes, end, i)
        if (tensor, box) not in self.known:
            self.known[tensor, box] = self.encode(tensor, axes, box)
        return [T.address_of(self.known[tensor, box]), *(tirx.convert(axis.start) for axis in reversed(axes))]

    def axis(self, tensor: Buffer, n: int, index: Expr) -> Axis:
        """The stride of an axis of one element means nothing, and a store's may be unaligned: it is then not used."""
        size, stride = tensor.shape[n], tensor.strides[n] * item_bytes(tensor)
        return Axis(size, tirx.Select(size > 1, stride & T.int64(-16), T.int64(0)), index)

    def is_edge(self, test: Expr, axis: Axis) -> bool:
        size = tirx.convert(axis.size).astype("int32")
        if isinstance(test, tirx.IntImm) or self.analyzer.can_prove(test):
            return True
        if isinstance(test, tirx.GE):  # a load fills in zeros before the start of an axis too
            return structural_equal(test.b, T.int32(0)) and self.analyzer.can_prove_equal(test.a, axis.start)
        return structural_equal(test.b, size) and self.analyzer.can_prove_equal(test.a, axis.start)

    def cut_short(self, axes: Sequence[Axis], test: Expr, i: Var) -> list[Axis]:
        """For rows that end before the tensor's do, as a packed sequence's.

        TMA knows only the ends of its axes. So the rows' axis becomes FAR long, and the box enters it so late that it
        ends where the rows must. That axis then starts before the tensor does. Two more axes, in place of the outer
        ones, spell this negative offset modulo 2^64, and every element inside the box gets its own address.

        The PTX manual does not say how wide TMA's sums are, but the address is right at any width that holds one, and
        sm_90a code runs on no chip but Hopper. The other way, a map that starts before its tensor, is not safe: TMA
        reads the map's first bytes in place of an element that is out of bounds, and faults if they are not mapped.
        """
        *outer, rows, cols = axes
        left = test.b - test.a  # how many rows exist from this one on
        if mentions(self.analyzer.simplify(left + i), {i}):
            raise ValueError(f"TMA cannot keep to the edge {test}")
        starts = [*outer, replace(rows, start=substitute(rows.start + left, {i: 0}) - FAR)]
        offset = sum(tirx.convert(axis.start).astype("int64") * axis.stride for axis in starts)
        offset = tirx.convert(offset).astype("uint64")
        high, low = (offset >> T.uint64(34), (offset >> T.uint64(4)) & T.uint64(FAR - 1))
        spelled = [Axis(FAR, T.int64(step), digit.astype("int32")) for step, digit in ((2**34, high), (16, low))]
        return [*spelled, replace(rows, size=FAR, start=FAR - left), cols]

    def encode(self, tensor: Buffer, axes: Sequence[Axis], box: Box) -> Var:
        handle, rank = Var(f"{tensor.name}_map", T.handle("tensormap").ty), len(axes)
        sizes = [tirx.convert(axis.size).astype("int64") for axis in reversed(axes)]
        operands = [
            tensor.data,
            *sizes,
            *(axis.stride for axis in axes[-2::-1]),
            box.cols,
            box.rows,
            *[1] * (2 * rank - 2),
        ]
        options = {"rank": rank, "swizzle": SWIZZLES[box.swizzle], "l2_promotion": L2_LINES}
        options |= {"force_cu_dtype": TFLOAT32} if box.to_tf32 else {}
        encode = tirx.tensormap_encode_tiled(handle, *operands, descriptor_dtype=tensor.dtype, **options)
        self.launch.host += [Bind(handle, T.tvm_stack_alloca("tensormap", 1)), tirx.Evaluate(encode)]
        return handle
