"""Codes to 16-bit floats, two at a time, with no conversion instruction: Ampere has none for any of the formats."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from tvm.ir import Expr
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Buffer

from tir_kernels.definitions.codes import code_value, scaled, unit_of
from tir_kernels.intrinsics.warp import PTX_TYPES, Operand, elements, pair, ptx, register, registers
from tir_kernels.specs import packing
from tir_kernels.specs.formats import Format, Integers, SmallFloats, Table

AND_OR, IF_THEN_ELSE = 0xF0 & 0xCC | 0xAA, 0xF0 & 0xCC | 0x0F & 0xAA  # lop3's truth tables
MANTISSA_BITS, BIASES, SIGN = {"float16": 10, "bfloat16": 7}, {"float16": 15, "bfloat16": 127}, 0x8000
LEAST_BFLOAT16 = 2.0**-133
# Selectors of prmt. Each digit names one of the eight bytes of two words, and with 8 added, asks for its top bit.
INTERLEAVING = 0x5140, 0x7362  # the bytes of both words in turn
TOP_BITS = INTERLEAVING[0] + 0x8888
MIDDLE = 127  # of the values of a byte
# Thread blocks have one axis, so this adds 0.
HIDDEN = "__forceinline__ __device__ unsigned hidden(unsigned value) { return value + threadIdx.y; }\n"


def twice(bits: Expr | int) -> Expr:
    return T.uint32(bits * 0x10001) if isinstance(bits, int) else T.Cast("uint32", bits) * T.uint32(0x10001)


def in_a_register(constant: int) -> Expr:
    """The same number, but hidden from ptxas, which then keeps it in a register for the whole main loop."""
    return T.cuda.func_call("hidden", T.uint32(constant), source_code=HIDDEN, return_type="uint32")


def pick(out: Expr, word: Expr, mask: int, base: int) -> None:
    ptx("lop3.b32", out, word, twice(mask), twice(base), AND_OR)


def fma(dtype: str, out: Expr, factor: Expr | int, addend: Expr) -> None:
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


def to_bfloat16(form: Integers, out: Expr, word: Expr, n: int, zero: Expr) -> None:
    """bfloat16's mantissa is a bit too short to hold a whole byte under a base, as float16's does.

    But its subnormals and the binade above them are evenly spaced. So a byte alone reads as that many times the least
    subnormal, and a byte's high code can be taken in place here too.
    """
    byte, bit = divmod(n * form.bits, 8)
    unit = unit_of(form, "bfloat16")
    ptx("and.b32", out, word >> T.uint32(8 * byte), twice(2**form.bits - 1 << bit))
    minus_zero = T.reinterpret("uint32", T.Cast("float32", zero) * T.float32(-unit)) >> T.uint32(16)
    fma("bfloat16", out, encoded(unit / LEAST_BFLOAT16 / 2**bit, "bfloat16"), twice(minus_zero))


def from_integers(form: Integers, dtype: str, out: Expr, word: Expr, zero: Expr) -> Iterator[int]:
    """A code set into the low bits of float16's 1024.0 reads as that number plus the code.

    One fma then takes away the number and the zero point together.
    """
    for n in range(16 // form.bits):
        if dtype == "bfloat16":
            to_bfloat16(form, out, word, n, zero)
        else:
            (four_bits_to_float16 if form.bits == 4 else eight_bits_to_float16)(out, word, n, zero)
        yield n


def mask_of(places: Iterable[int]) -> int:
    return sum(1 << place for place in places)


def places_in(dtype: str, form: SmallFloats) -> list[int]:
    """Where a code's bits go, from the lowest up: the exponent to the low end of the wider float's."""
    lowest = MANTISSA_BITS[dtype] - form.mantissa_bits
    return [*range(lowest, lowest + form.bits - 1), SIGN.bit_length() - 1]


def spread(form: SmallFloats, dtype: str, word: Expr, n: int) -> Expr:
    """A code whose bits lie side by side. Its sign has further to go than the rest.

    Adding ones from where it lands up to bit 14 carries it into bit 15, and the multiply-add that does both moves
    leaves the unit for bit operations, which is the busiest, to the masks. Seeing a power of two, ptxas would make a
    shift of it again.
    """
    (byte, bit), places = divmod(n * form.bits, 8), places_in(dtype, form)
    code = word >> T.uint32(8 * byte) & twice(2**form.bits - 1 << bit)
    landed_sign = 1 << places[0] + form.bits - 1
    return code * in_a_register(1 << places[0] - bit) + twice(SIGN - landed_sign) & twice(mask_of(places))


def moved(word: Expr, sources: Sequence[int], targets: Sequence[int]) -> Expr | None:
    """Those bits of each half word in these places, and zeros in the others; or None if it cannot be done this way.

    A multiplication makes a shifted copy of all the bits for each distance that one has to go. That works if no two
    of the copies' bits meet, since nothing is carried then, and no stray one lands on a target.
    """
    down = max(0, *(source - target for source, target in zip(sources, targets, strict=True)))
    distances = {target - source + down for source, target in zip(sources, targets, strict=True)}
    landed = [(source - down + distance) % 16 for source in sources for distance in distances]
    if len(set(landed)) < len(landed):
        return None
    if len(distances) > 1:
        word &= twice(mask_of(sources))
    return (word >> T.uint32(down)) * T.uint32(mask_of(distances)) & twice(mask_of(targets))


def gather(form: SmallFloats, dtype: str, word: Expr, sources: Sequence[int]) -> Expr:
    """A code whose bits are scattered to suit bfloat16. To float16's places it may have to go by way of those."""
    targets, by_way_of = places_in(dtype, form), places_in("bfloat16", form)
    directly = moved(word, sources, targets)
    return moved(moved(word, sources, by_way_of), by_way_of, targets) if directly is None else directly


def from_small_floats(form: SmallFloats, dtype: str, out: Expr, word: Expr) -> Iterator[int]:
    """A code whose exponent is moved to the low end of a wider float's reads as its value times a power of two.

    That holds for subnormals too, so one fma makes up for the difference of the biases.
    """
    for n in range(16 // form.bits):
        bits = (
            gather(form, dtype, word, form.scattered_bits[n]) if form.scattered_bits else spread(form, dtype, word, n)
        )
        ptx("mov.b32", out, bits)
        fma(dtype, out, encoded(2.0 ** (BIASES[dtype] - form.bias), dtype), twice(SIGN))  # adding -0 changes nothing
        yield n


def look_up(out: Expr, table: bytes, indices: Expr) -> None:
    """prmt has room for one constant. ptxas would move the other into a register anew for each lookup."""
    first, second = struct.unpack("<2I", table)
    ptx("prmt.b32", out, in_a_register(first), T.uint32(second), indices)


def selections(planes: Sequence[bytes], found: Buffer, word: Expr) -> Iterator[int]:
    """For any table. A code's top bit chooses the half, by a mask that prmt makes too."""
    scratch = registers("lookup", 3)
    indices, in_second_half, second = scratch[0], scratch[1], scratch[2]
    ptx("and.b32", indices, word, twice(0x7777))
    for half in range(2):
        if half:  # a shift by 16, on the unit for multiplying: that for bit operations sets this converter's pace
            ptx("mul.hi.u32", indices, indices, in_a_register(1 << 16))
        ptx("prmt.b32", in_second_half, word << T.uint32(4), word, T.uint32(TOP_BITS + half * 0x2222))
        for byte, plane in enumerate(planes):
            look_up(found[byte], plane[:8], indices)
            look_up(second, plane[8:], indices)
            ptx("lop3.b32", found[byte], in_second_half, second, found[byte], IF_THEN_ELSE)
        yield half


def lies_either_side(plane: bytes) -> bool:
    """Whether of any two bytes eight apart, one is at most 127 below MIDDLE and the other at most 127 above."""
    return all(min(pair) <= MIDDLE <= max(pair) <= MIDDLE + 127 for pair in zip(plane[:8], plane[8:], strict=True))


def differences(planes: Sequence[bytes], found: Buffer, word: Expr) -> Iterator[int]:
    """For planes that pass `lies_either_side`. It needs no mask, and joins the halves on the unit for multiplying.

    For an index from 8 up, prmt gives not the byte but eight copies of its top bit. So the first half of the table is
    looked up by the codes as they are, and the second by the codes with their top bits flipped. Entries i and i + 8
    are kept as distances from MIDDLE, with equal top bits. If entry i is the greater, those bits are 0, and the first
    lookup less the second is its distance, or minus that of entry i + 8. Otherwise both are kept as 255 less their
    distance, which turns the signs round. Adding MIDDLE gives the entry, and takes back what its byte has borrowed.
    """
    scratch = registers("lookup", 2)
    flipped, second = scratch[0], scratch[1]
    ptx("xor.b32", flipped, word, twice(0x8888))
    for half in range(2):
        for byte, plane in enumerate(planes):
            kept = bytes(abs(x - MIDDLE) ^ (0 if plane[n % 8] > plane[n % 8 + 8] else 255) for n, x in enumerate(plane))
            look_up(found[byte], kept[:8], word >> T.uint32(16 * half))
            look_up(second, kept[8:], flipped >> T.uint32(16 * half))
            # Seeing the factor, ptxas would make one addition of all three terms, on the unit for bit operations.
            minus_one = in_a_register(2**32 - 1)
            ptx("mov.b32", found[byte], second * minus_one + found[byte] + T.uint32(MIDDLE * 0x01010101))
        yield half


def from_table(form: Table, dtype: str, out: Expr, word: Expr) -> Iterator[int]:
    """prmt takes four codes at once, and looks each up among eight bytes.

    So four codes take four lookups: in each half of two planes, of the entries' low and of their high bytes.
    """
    signed = (value or -0.0 for value in form.values_in_layout)  # 0 then pairs with a positive entry
    entries = struct.pack("<16H", *(encoded(value, dtype) for value in signed))
    planes, low_and_high = (entries[0::2], entries[1::2]), registers("looked_up", 2)
    look_up_halves = differences if all(map(lies_either_side, planes)) else selections
    for half in look_up_halves(planes, low_and_high, word):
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
def convert(form: Format, dtype: str, prescaled: bool = False) -> str:
    """Half a tile of words: 16 outputs by as many inputs as one word a lane holds.

    After the words come the outputs' zero points, if the format allows any, and then their scales if `prescaled`.
    """
    bits, depth = form.bits, packing.tile_depth(form.bits) // 2

    def zero_point(factors: Sequence[Buffer], n: Expr) -> list[Expr]:
        return [factors[0][n]] if form.allows_zero_points else []

    def describe(values: Buffer, words: Buffer, *factors: Buffer) -> None:
        with elements("SS", 16, depth) as (n, k):
            value = code_value(form, dtype, words[packing.locate(n, k, bits)[1]], k, *zero_point(factors, n))
            T.buffer_store(values, scaled(value, factors[-1][n]) if prescaled else value, [n, k])

    def implement(values: Buffer, words: Buffer, *others: Any) -> None:
        *factors, quad, lane = others
        out = registers("converted", 1)[0]
        for row in (quad, quad + 8):
            word = T.reinterpret("uint32", words[packing.locate(row, 2 * lane, bits)[1]])
            for n in CONVERTERS[type(form)](form, dtype, out, word, *zero_point(factors, row)):
                if prescaled:
                    fma(dtype, out, T.reinterpret("uint16", factors[-1][row]), twice(SIGN))
                T.buffer_store(values, T.reinterpret(f"{dtype}x2", out), [row, pair(lane, n)])

    reach = packing.locate(15, depth - 1, bits)[1] + 1
    inputs = [Operand((reach,), "int32")]
    if form.allows_zero_points:
        inputs.append(Operand((16,), "int32"))
    if prescaled:
        inputs.append(Operand((16,), dtype))
    name = f"convert_{form.name or bits}_{dtype}_{prescaled}"
    return register(name, Operand((16, depth), dtype), inputs, describe, implement)
