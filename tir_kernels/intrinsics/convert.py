"""Codes to 16-bit floats, two at a time, with no conversion instruction.

A code set into the low bits of 1024.0 (float16) or 128.0 (bfloat16) reads as that number plus the code. One fma then
takes away the number and the zero point together.
"""

from collections.abc import Callable
from functools import cache

from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.quantized import centered
from tir_kernels.intrinsics.warp import PTX_TYPES, Operand, elements, pair, ptx, register, registers
from tir_kernels.specs import packing

AND_OR, AND_XOR = 0xF0 & 0xCC | 0xAA, 0xF0 & 0xCC ^ 0xAA  # lop3's truth tables


def twice(bits: Expr | int) -> Expr:
    return T.uint32(bits * 0x10001) if isinstance(bits, int) else T.Cast("uint32", bits) * T.uint32(0x10001)


def pick(out: Expr, word: Expr, mask: int, base: int, table: int = AND_OR) -> None:
    ptx("lop3.b32", out, word, twice(mask), twice(base), table)


def fma(dtype: str, out: Expr, factor: int, addend: Expr) -> None:
    ptx(f"fma.rn.{PTX_TYPES[dtype]}x2", out, out, twice(factor), addend)


def four_bits_to_float16(out: Expr, word: Expr, n: int, zero: Expr) -> None:
    """A byte's high code is taken in place, 16 times too large. The fma undoes that at no cost."""
    pick(out, word >> T.uint32(n // 2 * 8), 0xF0 if n % 2 else 0x0F, 0x6400)
    if n % 2:
        fma("float16", out, 0x2C00, twice(zero * 16 + 0xD400))  # / 16 - (64 + zero)
    else:
        fma("float16", out, 0x3C00, twice(zero + 0xE400))  # - (1024 + zero)


def eight_bits_to_float16(out: Expr, word: Expr, n: int, zero: Expr) -> None:
    ptx("prmt.b32", out, word, T.uint32(0x64), T.uint32(0x4240 + n * 0x0101))
    fma("float16", out, 0x3C00, twice(zero + 0xE400))


def four_bits_to_bfloat16(out: Expr, word: Expr, n: int, zero: Expr) -> None:
    pick(out, word >> T.uint32(n * 4), 0x0F, 0x4300)
    fma("bfloat16", out, 0x3F80, twice(zero + 0xC300))  # - (128 + zero)


def eight_bits_to_bfloat16(out: Expr, word: Expr, n: int, zero: Expr) -> None:
    """bfloat16 has room for seven bits. The eighth chooses between -256 and -128, which leaves code - 128."""
    top, codes = registers("top", 1)[0], word >> T.uint32(n * 8)
    pick(out, codes, 0x7F, 0x4300)
    pick(top, codes, 0x80, 0xC380, AND_XOR)
    fma("bfloat16", out, 0x3F80, top)
    fma("bfloat16", out, 0x3F80, twice(T.reinterpret("uint32", T.Cast("float32", 128 - zero)) >> T.uint32(16)))


CONVERTERS: dict[tuple[int, str], Callable[[Expr, Expr, int, Expr], None]] = {
    (4, "float16"): four_bits_to_float16,
    (8, "float16"): eight_bits_to_float16,
    (4, "bfloat16"): four_bits_to_bfloat16,
    (8, "bfloat16"): eight_bits_to_bfloat16,
}


@cache
def convert(bits: int, dtype: str) -> str:
    """Half a tile of words: 16 outputs by as many inputs as one word a lane holds."""
    depth = packing.tile_depth(bits) // 2

    def describe(integers: Buffer, words: Buffer, zeros: Buffer) -> None:
        with elements("SS", 16, depth) as (n, k):
            T.buffer_store(integers, centered(words[packing.locate(n, k, bits)[1]], k, zeros[n], bits, dtype), [n, k])

    def implement(integers: Buffer, words: Buffer, zeros: Buffer, quad: Expr, lane: Expr) -> None:
        out = registers("converted", 1)[0]
        for row in (quad, quad + 8):
            word = T.reinterpret("uint32", words[packing.locate(row, 2 * lane, bits)[1]])
            for n in range(depth // 8):
                CONVERTERS[bits, dtype](out, word, n, zeros[row])
                T.buffer_store(integers, T.reinterpret(f"{dtype}x2", out), [row, pair(lane, n)])

    reach = packing.locate(15, depth - 1, bits)[1] + 1
    inputs = [Operand((reach,), "int32"), Operand((16,), "int32")]
    return register(f"convert_{bits}_{dtype}", Operand((16, depth), dtype), inputs, describe, implement)
