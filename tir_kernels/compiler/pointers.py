"""Keeps the arithmetic of shared memory's addresses as cheap under NVRTC as nvcc makes it.

An access takes a register and a constant offset, and the lowering writes each index as such a sum. nvcc finds the two
parts again. NVRTC widens the index to 64 bits and merges them, at two or three more instructions an access: a tenth of
a GEMM's main loop on sm_80. So TVM's pointers into shared memory are given the type `SharedPointer` of prelude.h.
"""

import re
from itertools import accumulate


def _terms(text: str) -> tuple[str, str, str] | None:
    """(a, b, rest) if the text is "(a + b)" and a rest that begins with ")". TVM brackets every operation."""
    depths = list(accumulate((letter == "(") - (letter == ")") for letter in text))
    end = depths.index(0)
    plus = next((at for at in range(end) if depths[at] == 1 and text.startswith(" + ", at)), None)
    if plus is None or not text.startswith("))", end):
        return None
    return text[1:plus], text[plus + len(" + ") : end], text[end + 1 :]


def _split_index(access: re.Match[str]) -> str:
    tile, index = access.groups()
    if (terms := _terms(index)) is None:
        return access[0]
    first, second, rest = terms
    return f"({tile}.from({first}) + {second}{rest}"


def narrow_shared_pointers(code: str) -> str:
    for pool in re.findall(r"extern __shared__ .* (\w+)\[\];", code):
        start = f"((char*){pool})"
        declaration = re.compile(rf"(?m)^( +)([\w ]+)\* (\w+)( = .*{re.escape(start)})")
        for _, _, tile, _ in declaration.findall(code):
            code = re.sub(rf"\(({tile}) \+ (\(.*)", _split_index, code)
        code = declaration.sub(r"\1SharedPointer<\2> \3\4", code).replace(start, f"SharedPointer<char>({pool})")
    return code
