"""Where a quantized code is kept. Integer arithmetic only, so that the definition and the packer share it.

The codes of an [N, K] weight are int32 `words[ceil(K / tile_depth), ceil(N / 16) * 128]`. A tile is 16 outputs by
`tile_depth` inputs in 128 words. Each lane of a warp takes four of them in one 16-byte load, and finds there just the
codes that mma wants from that lane: outputs n and n + 8, inputs 2 lane + 8 i + {0, 1}.

To suit its converter, a format may also scatter the bits within each half of a word, or swap some codes for others:
see `formats.Format`.
"""

from typing import Any

Index = Any  # an int, a TensorIR expression or a tensor of integers

TILE_OUTPUTS = 16
TILE_WORDS = 128
WORDS_AN_OUTPUT = TILE_WORDS // TILE_OUTPUTS


def tile_depth(bits: int) -> int:
    return TILE_WORDS * 32 // bits // TILE_OUTPUTS


def locate(n: Index, k: Index, bits: int, in_order: bool = False) -> tuple[Index, Index, Index]:
    """The row and the column of the word that holds the code of output n and input k, and the code's lowest bit.

    Neighbouring inputs lie in the two halves of a word, so one mask extracts both halves of an mma register. With
    `in_order` they lie side by side, which suits a table: one lookup takes four codes from one half of a word.
    """
    depth = tile_depth(bits)
    lane = n % 8 * 4 + k % 8 // 2
    word = k % depth // (depth // 2) * 2 + n % 16 // 8
    register = k % (depth // 2) // 8
    bit = (register * 2 + k % 2) * bits if in_order else k % 2 * 16 + register * bits
    return k // depth, n // 16 * TILE_WORDS + lane * 4 + word, bit
