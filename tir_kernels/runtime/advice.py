"""What to say when a module is missing, stale or damaged: which one, and the command that builds it."""

import json
import shlex
from pathlib import Path

from tir_kernels.compiler.listing import spec_to_json
from tir_kernels.compiler.manifest import MANIFEST
from tir_kernels.compiler.stages import code_suffix
from tir_kernels.kinds import kernels_for, kind_of
from tir_kernels.runtime import settings
from tir_kernels.specs import CARDS, Card, Kernel


def _command(kernel: Kernel, card: Card, folder: Path, *what: str) -> str:
    words = ["tir-kernels", "build", "--arch", kernel.arch, "--out", str(folder), *what]
    if file := kind_of(kernel.spec).source_file:
        words += ["--import", file]
    if kernel.arch != "cpu" and not any(
        kernel in kernels_for(kernel.spec, each, kernel.arch) for each in CARDS.values()
    ):
        words += ["--card", f"{card.name}:{card.capability}:{card.multiprocessors}"]
    return shlex.join(words)


def _only(kernel: Kernel) -> tuple[str, str]:
    return "--spec", json.dumps(spec_to_json(kernel.spec))


def _why_unreadable(folder: Path, module: Path) -> str | None:
    try:
        if not folder.is_dir():
            return "is not a directory"
        if module.exists():
            module.open("rb").close()
    except PermissionError as error:
        return f"cannot be read by this user ({error})"
    return None


def faults(kernel: Kernel, card: Card) -> list[str]:
    """What is wrong with the built directories, none of which holds a sound module of this kernel."""
    found = []
    for store in settings.built_directories():
        if reason := _why_unreadable(store.folder, store.path(kernel)):
            found.append(f"{store.folder}, in TIR_KERNELS_PATH, {reason}.")
            continue
        manifest = store.folder / MANIFEST
        what = ("--list", str(manifest)) if manifest.is_file() else _only(kernel)
        if store.path(kernel).exists():
            fault = f"{store.path(kernel)} is damaged and was not loaded."
            found.append(f"{fault} Rebuild it with:\n  {_command(kernel, card, store.folder, *what)}")
        elif store.has(kernel, code_suffix(kernel)):
            command = shlex.join(["tir-kernels", "build", "--link-only", "--out", str(store.folder)])
            found.append(f"{store.path(kernel, code_suffix(kernel))} was never linked. Link it with:\n  {command}")
        elif stale := store.stale(kernel):
            is_own = kind_of(kernel.spec).source_digest()
            builder = "other code or another Python" if is_own else "another release of tir-kernels"
            fault = f"{stale[-1]} is stale and was not loaded: {builder} built it."
            found.append(f"{fault} Rebuild it with:\n  {_command(kernel, card, store.folder, *what)}")
    return found


def missing(kernel: Kernel, card: Card, reason: str, found: list[str]) -> str:
    stores = settings.built_directories()
    folder = stores[0].folder if stores else Path("kernels").absolute()
    then = "" if stores else f", then set TIR_KERNELS_PATH={shlex.quote(str(folder))}"
    remedy = f"Build this kernel with the command below{then}:\n  {_command(kernel, card, folder, *_only(kernel))}"
    return "\n".join([f"{kernel} is not built, and {reason}.", *found, remedy])
