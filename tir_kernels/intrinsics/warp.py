"""What all intrinsics share: how a warp holds a tile, and how an intrinsic is registered.

Buffers keep their mathematical indices. A warp is 8 quads of 4 lanes, and in every fragment a thread holds rows
`quad + 8 m` and columns `2 lane + 8 n + {0, 1}`. That is true of both operands and the accumulator of mma. Only
operands of single bytes differ: a register holds four neighbours, which are columns `4 lane + 16 n + {0, 1, 2, 3}`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.s_tir import TensorIntrin
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tir_kernels.specs.kernel import E4M3, E5M2

SHARED, LOCAL = "shared.dyn", "local"
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", E4M3: "e4m3", E5M2: "e5m2"}  # as operands
WORD = 4  # bytes: a register

# A loop marked THREADS = s is one digit of the thread's number: thread t runs iteration t // s % extent.
THREADS = "tk.threads"
LANE, QUAD, WARP, GROUP = 1, 4, 32, 128


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: str
    scope: str = LOCAL


def register(
    name: str,
    result: Operand,
    inputs: Sequence[Operand],
    describe: Callable,
    implement: Callable,
    updates: bool = False,
) -> str:
    """Both functions take (result, *inputs); `implement` takes the thread's (quad, lane) as well."""

    def function(body: Callable[..., None]) -> PrimFunc:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            buffers = [
                T.match_buffer(T.arg("operand", T.handle()), o.shape, o.dtype, scope=o.scope, offset_factor=1)
                for o in (result, *inputs)
            ]
            whole = [buffer[tuple(slice(0, size) for size in buffer.shape)] for buffer in buffers]
            with T.sblock("root"):
                T.reads(*whole[0 if updates else 1 :])
                T.writes(whole[0])
                body(*buffers)
        return builder.get()

    def by_thread(*buffers: Buffer) -> None:
        with T.serial(8, annotations={THREADS: QUAD}) as quad, T.serial(4, annotations={THREADS: LANE}) as lane:
            implement(*buffers, quad, lane)

    TensorIntrin.register(f"tk.{name}", function(describe), function(by_thread), override=True)
    return f"tk.{name}"


@contextmanager
def elements(kinds: str, *extents: int) -> Iterator[Sequence[Expr]]:
    """The loops and block of a description."""
    with T.grid(*extents) as loops, T.sblock("element"):
        yield T.axis.remap(kinds, loops)


def registers(name: str, count: int, dtype: str = "uint32") -> Buffer:
    return IRBuilder.name(name, T.alloc_buffer((count,), dtype, scope=LOCAL))


def pair(lane: Expr, n: int) -> Expr:
    """The two neighbours that a lane holds of columns 8 n to 8 n + 7."""
    return T.Ramp(8 * n + 2 * lane, 1, 2)


def word(fragment: Buffer, row: Expr, lane: Expr, n: int) -> Expr:
    """The register that a lane holds of a row's nth 16 bytes."""
    count = WORD * 8 // fragment.dtype.bits
    first = 4 * count * n + count * lane
    return T.reinterpret("uint32", fragment[row, T.Ramp(first, 1, count) if count > 1 else first])


def ptx(instruction: str, *operands: Expr | int) -> None:
    T.evaluate(T.ptx[instruction](*operands))
