"""Codes to 16-bit floats, two at a time, with no conversion instruction: Ampere has none for any of the formats."""

import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.codes import code_value
from tir_kernels.intrinsics.warp import PTX_TYPES, Operand, elements, pair, ptx, register, registers
from tir_kernels.specs import packing
from tir_kernels.specs.formats import Format, Integers, SmallFloats, Table

AND_OR, AND_XOR, IF_THEN_ELSE = 0xF0 & 0xCC | 0xAA, 0xF0 & 0xCC ^ 0xAA, 0xF0 & 0xCC | 0x0F & 0xAA  # lop3's truth tables
MANTISSA_BITS, BIASES, SIGN = {"float16": 10, "bfloat16": 7}, {"float16": 15, "bfloat16": 127}, 0x8000
# Selectors of prmt. Each digit names one of the eight bytes of two words, and with 8 added, asks for its top bit.
INTERLEAVING = 0x5140, 0x7362  # the bytes of both words in turn
TOP_BITS = INTERLEAVING[0] + 0x8888
# Thread blocks have one axis, so this adds 0.
HIDDEN = "__forceinline__ __device__ unsigned hidden(unsigned value) { return value + threadIdx.y; }\n"


def twice(bits: Expr | int) -> Expr:
    return T.uint32(bits * 0x10001) if isinstance(bits, int) else T.Cast("uint32", bits) * T.uint32(0x10001)


def in_a_register(constant: int) -> Expr:
    """The same number, but hidden from ptxas, which then keeps it in a register for the whole main loop."""
    return T.cuda.func_call("hidden", T.uint32(constant), source_code=HIDDEN, return_type="uint32")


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


INTEGER_CONVERTERS: dict[tuple[int, str], Callable[[Expr, Expr, int, Expr], None]] = {
    (4, "float16"): four_bits_to_float16,
    (8, "float16"): eight_bits_to_float16,
    (4, "bfloat16"): four_bits_to_bfloat16,
    (8, "bfloat16"): eight_bits_to_bfloat16,
}


def from_integers(form: Integers, dtype: str, out: Expr, word: Expr, zero: Expr) -> Iterator[int]:
    """A code set into the low bits of 1024.0 (float16) or 128.0 (bfloat16) reads as that number plus the code.

    One fma then takes away the number and the zero point together.
    """
    for n in range(16 // form.bits):
        INTEGER_CONVERTERS[form.bits, dtype](out, word, n, zero)
        yield n


def from_small_floats(form: SmallFloats, dtype: str, out: Expr, word: Expr) -> Iterator[int]:
    """A code whose exponent is moved to the low end of a wider float's reads as its value times a power of two.

    That holds for subnormals too, so one fma makes up for the difference of the biases. The sign has further to go
    than the rest. Adding ones from where it lands up to bit 14 carries it into bit 15, and the multiply-add that does
    both moves leaves the unit for bit operations, which is the busiest, to the masks. Seeing a power of two, ptxas
    would make a shift of it again.
    """
    mantissa_bits, bias = MANTISSA_BITS[dtype], BIASES[dtype]
    lowest = mantissa_bits - form.mantissa_bits
    sign = 1 << lowest + form.bits - 1
    for n in range(16 // form.bits):
        byte, bit = divmod(n * form.bits, 8)
        code = word >> T.uint32(8 * byte) & twice(2**form.bits - 1 << bit)
        ptx("mad.lo.u32", out, code, in_a_register(1 << lowest - bit), twice(SIGN - sign))
        ptx("and.b32", out, out, twice(SIGN | sign - (1 << lowest)))
        fma(dtype, out, encoded(2.0 ** (bias - form.bias), dtype), twice(SIGN))  # adding -0 changes nothing
        yield n


def from_table(form: Table, dtype: str, out: Expr, word: Expr) -> Iterator[int]:
    """prmt takes four codes at once, and looks each up among eight bytes.

    So four codes take four lookups: of the low and the high bytes, in each half of the table. A code's top bit then
    chooses the half, by a mask that prmt makes too, since it can fill a byte with another's top bit.
    """
    entries = struct.pack("<16H", *(encoded(value, dtype) for value in form.values))
    low_and_high, scratch = registers("looked_up", 2), registers("lookup", 3)
    indices, in_second_half, second = scratch[0], scratch[1], scratch[2]
    ptx("and.b32", indices, word, twice(0x7777))
    for half in range(2):
        if half:  # a shift by 16, on the unit for multiplying: that for bit operations sets this converter's pace
            ptx("mul.hi.u32", indices, indices, in_a_register(1 << 16))
        ptx("prmt.b32", in_second_half, word << T.uint32(4), word, T.uint32(TOP_BITS + half * 0x2222))
        for byte in range(2):
            found, table = low_and_high[byte], struct.unpack("<4I", entries[byte::2])
            # prmt has room for one constant. ptxas would move another into a register anew for each lookup.
            ptx("prmt.b32", found, in_a_register(table[0]), T.uint32(table[1]), indices)
            ptx("prmt.b32", second, in_a_register(table[2]), T.uint32(table[3]), indices)
            ptx("lop3.b32", found, in_second_half, second, found, IF_THEN_ELSE)
        for n, selector in enumerate(INTERLEAVING):
            ptx("prmt.b32", out, low_and_high[0], low_and_high[1], T.uint32(selector))
            yield 2 * half + n


def encoded(value: float, dtype: str) -> int:
    """The bits of the nearest 16-bit float."""
    return int(np.array(value, dtype=getattr(ml_dtypes, dtype, dtype)).view(np.uint16))


# Each puts the pairs of one word into `out`, one after the other, and yields the number of each when it is there.
CONVERTERS: dict[type[Format], Callable[..., Iterator[int]]] = {
    Integers: from_integers,
    SmallFloats: from_small_floats,
    Table: from_table,
}


@cache
def convert(form: Format, dtype: str) -> str:
    """Half a tile of words: 16 outputs by as many inputs as one word a lane holds."""
    bits, depth = form.bits, packing.tile_depth(form.bits) // 2

    def describe(values: Buffer, words: Buffer, *zeros: Buffer) -> None:
        with elements("SS", 16, depth) as (n, k):
            word = words[packing.locate(n, k, bits)[1]]
            T.buffer_store(values, code_value(form, dtype, word, k, *(zero[n] for zero in zeros)), [n, k])

    def implement(values: Buffer, words: Buffer, *others: Any) -> None:
        *zeros, quad, lane = others
        out = registers("converted", 1)[0]
        for row in (quad, quad + 8):
            word = T.reinterpret("uint32", words[packing.locate(row, 2 * lane, bits)[1]])
            for n in CONVERTERS[type(form)](form, dtype, out, word, *(zero[row] for zero in zeros)):
                T.buffer_store(values, T.reinterpret(f"{dtype}x2", out), [row, pair(lane, n)])

    reach = packing.locate(15, depth - 1, bits)[1] + 1
    inputs = [Operand((reach,), "int32")]
    if form.allows_zero_points:
        inputs.append(Operand((16,), "int32"))
    return register(f"convert_{form.name or bits}_{dtype}", Operand((16, depth), dtype), inputs, describe, implement)
