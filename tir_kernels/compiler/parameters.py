"""The names of a kernel's parameters, in order. They are appended to its code and its module as a last line.

Compilers and the loader ignore that line, and a program that has no TVM can still pass arguments by name.
"""

from collections.abc import Iterable

MARK = b"\n// parameters: "


def with_parameters(content: bytes, names: Iterable[str]) -> bytes:
    return content + MARK + " ".join(names).encode() + b"\n"


def parameters_in(content: bytes) -> tuple[str, ...]:
    """Empty for code that no definition gave."""
    _, mark, rest = content.rpartition(MARK)
    return tuple(rest.partition(b"\n")[0].decode().split()) if mark else ()
