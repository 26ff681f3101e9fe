"""A folder of built kernels: the cache, or what `tir-kernels build` writes.

A file's name is its key: spec, architecture, config and the compiler's digest. Its last line is a checksum of that name
and its content, which compilers and the loader ignore. So a file that was cut short, altered or renamed counts as
absent, and no index has to be kept in step with the files.
"""

import hashlib
import json
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tir_kernels.kinds import KINDS, kind_of
from tir_kernels.specs import Config, Kernel, Spec

PACKAGE = Path(__file__).parents[1]
WRITTEN_BY_ALL = 0o666  # the mode of a lock file, which every user of its folder must be able to take
# All that decides a module's code.
SOURCES = (
    *(f"{layer}/**/*.py" for layer in ("specs", "kinds", "definitions", "intrinsics", "lowering", "schedules")),
    "lang/*.py",
    *(
        f"compiler/{name}"
        for name in ("emit.py", "scheduling.py", "parameters.py", "link.py", "nvrtc.py", "pointers.py", "*.h", "*.c")
    ),
)


@cache
def compiler_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SOURCES for path in PACKAGE.glob(pattern)):
        digest.update(f"{path.relative_to(PACKAGE)}\0{path.read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()[:12]


def code_digest(spec: Spec) -> str:
    """Of all the code that decides the spec's modules: the compiler's, and for a kernel of a user's own, that too."""
    return compiler_digest() + kind_of(spec).source_digest()


def _hash(record: Spec | Config) -> str:
    return hashlib.sha256(json.dumps(record.changed(), sort_keys=True).encode()).hexdigest()[:12]


def spec_key(kernel: Kernel) -> str:
    """The start of the key, which all configs of a spec share in every release."""
    return f"{kernel.spec.operator}-{kernel.spec.dtype}-{_hash(kernel.spec)}-{kernel.arch}"


def key(kernel: Kernel) -> str:
    return f"{spec_key(kernel)}-{_hash(kernel.config)}-{code_digest(kernel.spec)}"


def is_stale(path: Path) -> bool:
    """Whether other code built the module. A user's kernel that is not defined here is judged by the compiler alone."""
    kind = KINDS.get(path.name.partition("-")[0])
    return compiler_digest() + (kind.source_digest() if kind else "") not in path.name


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the new, and a process that has the old one mapped keeps it."""
    beside = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        beside.write_bytes(content)
        beside.replace(path)
    finally:
        beside.unlink(missing_ok=True)


def _seal(name: str, content: bytes) -> bytes:
    return f"\n// sha256 {hashlib.sha256(name.encode() + content).hexdigest()}\n".encode()


SEAL_BYTES = len(_seal("", b""))


def write_sealed(path: Path, content: bytes) -> None:
    """Writes the content and its checksum, which `read_sealed` verifies."""
    replace_file(path, content + _seal(path.name, content))


def read_sealed(path: Path) -> bytes | None:
    """None for a file that is missing, damaged or out of this user's reach."""
    try:
        sealed = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    content = sealed[:-SEAL_BYTES]
    return content if sealed[-SEAL_BYTES:] == _seal(path.name, content) else None


@dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, kernel: Kernel, suffix: str = ".so") -> Path:
        return self.folder / (key(kernel) + suffix)

    def write(self, kernel: Kernel, suffix: str, content: bytes) -> None:
        write_sealed(self.path(kernel, suffix), content)

    def read(self, kernel: Kernel, suffix: str = ".so") -> bytes | None:
        return read_sealed(self.path(kernel, suffix))

    def has(self, kernel: Kernel, suffix: str = ".so") -> bool:
        return self.read(kernel, suffix) is not None

    def stale(self, kernel: Kernel) -> list[Path]:
        """The files that were built for this kernel's spec from other code."""
        digest = code_digest(kernel.spec)
        return sorted(path for path in self.folder.glob(f"{spec_key(kernel)}-*") if digest not in path.name)
