"""A built directory's manifest: a list of kernels (see `listing`) with one more table, of their modules."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from tir_kernels.compiler import listing
from tir_kernels.compiler.link import ARCHS
from tir_kernels.compiler.store import WRITTEN_BY_ALL, Store, compiler_digest
from tir_kernels.specs import Kernel, Spec

MANIFEST = "manifest.json"


def _kernel(row: dict) -> Kernel:
    spec = listing.spec_from_json(row["spec"])
    if row["arch"] not in ["cpu", *ARCHS]:
        raise ValueError(f"arch is {row['arch']!r}, but must be cpu or one of {', '.join(ARCHS)}")
    return Kernel(spec, listing.record_from_json(spec.config_type, row["config"]), row["arch"])


def _current_rows(document: listing.Document) -> list[dict]:
    """The rows that this release wrote. Those of another may have configs that no longer exist."""
    return [row for row in document.get("modules", []) if row["compiler"] == compiler_digest()]


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f'{path} has a damaged row in "modules" ({error!r}): delete that table and rebuild') from None


def current_kernels(folder: Path) -> list[Kernel]:
    document = listing.read_document(folder / MANIFEST)
    with _naming_damage(folder / MANIFEST):
        return [_kernel(row) for row in _current_rows(document)]


def extend(folder: Path, specs: Iterable[Spec], kernels: Iterable[Kernel]) -> None:
    """Specs stay for good, so that the manifest can rebuild the directory in any later release."""
    path = folder / MANIFEST
    modules = [
        {
            "file": Store(folder).path(kernel).name,
            "spec": listing.spec_to_json(kernel.spec),
            "config": kernel.config.changed(),
            "arch": kernel.arch,
            "compiler": compiler_digest(),
        }
        for kernel in kernels
    ]
    with FileLock(folder / ".lock", mode=WRITTEN_BY_ALL):
        document = listing.read_or_start(path)
        with _naming_damage(path):
            # A user's kernel that was edited has a new file under the same spec and config.
            rebuilt = [_without_file(row) for row in modules]
            kept = [row for row in _current_rows(document) if _without_file(row) not in rebuilt]
        document["specs"] = listing.with_rows(document["specs"], map(listing.spec_to_json, specs))
        document["modules"] = listing.with_rows(kept, modules)
        listing.write_document(path, document)


def _without_file(row: dict) -> dict:
    return {name: value for name, value in row.items() if name != "file"}
