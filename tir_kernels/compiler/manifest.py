"""A built directory's manifest: a list of kernels (see `listing`) with one more table, of their modules."""

from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from tir_kernels.compiler import listing
from tir_kernels.compiler.link import ARCHS
from tir_kernels.compiler.store import Store, compiler_digest
from tir_kernels.specs import Kernel, Spec

MANIFEST = "manifest.json"


def _kernel(row: dict) -> Kernel:
    spec = listing.spec_from_json(row["spec"])
    if row["arch"] not in ["cpu", *ARCHS]:
        raise ValueError(f"arch is {row['arch']!r}, but must be cpu or one of {', '.join(ARCHS)}")
    return Kernel(spec, listing.record_from_json(spec.config_type, row["config"]), row["arch"])


def current_kernels(folder: Path) -> list[Kernel]:
    """The rows that this release wrote. Those of another may have configs that no longer exist."""
    path = folder / MANIFEST
    rows = listing.read_document(path).get("modules", [])
    try:
        return [_kernel(row) for row in rows if row["compiler"] == compiler_digest()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f'{path} has a damaged row in "modules" ({error!r}): delete that table and rebuild') from None


def extend(folder: Path, specs: Iterable[Spec], kernels: Iterable[Kernel]) -> None:
    """Specs stay for good, so that the manifest can rebuild the directory in any later release."""
    path = folder / MANIFEST
    with FileLock(folder / ".lock"):
        if path.exists():
            specs, kernels = [*specs, *listing.read_specs(path)], [*kernels, *current_kernels(folder)]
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
        listing.write_document(path, specs, modules=modules)
