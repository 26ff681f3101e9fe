"""The job that builds a kernel into the cache, which other processes and other users may be filling too."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tir_kernels.compiler.stages import emit_code, link_code
from tir_kernels.compiler.store import WRITTEN_BY_ALL, read_sealed, write_sealed
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.specs import Kernel

READ_BY_ALL = 0o644


def unwritable(folder: Path, error: OSError) -> BuildError:
    return BuildError(f"cannot build into the cache {folder} (TIR_KERNELS_CACHE moves it): {error}")


def make_folder(folder: Path) -> None:
    """It gets the permissions of the cache's root, so that the first user's umask cannot lock the others out."""
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            shutil.copymode(folder.parent, folder)
    except OSError as error:
        raise unwritable(folder, error) from None


@contextmanager
def _locked(lock: Path, wait: bool) -> Iterator[bool]:
    """Yields False if another process has the lock. The system releases it when its holder is killed.

    A lock only saves repeated work. So where it cannot be had, such as another user's file, the work goes on without.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock, timeout=-1 if wait else 0, mode=WRITTEN_BY_ALL))
            ours = True
        except (OSError, NotImplementedError) as error:
            ours = not isinstance(error, Timeout)
        yield ours


def fill(path: Path, kernel: Kernel, capability: int, *, background: bool = False) -> None:
    """Builds the kernel's module at `path`, unless another process does.

    Background jobs have locks of their own, since a call must not wait for a process of the lowest priority.
    """
    with _locked(path.with_suffix(".background.lock" if background else ".lock"), wait=not background) as ours:
        if not ours or read_sealed(path) is not None:
            return
        module = link_code(kernel, emit_code(kernel), [capability])
        try:
            write_sealed(path, module)
            path.chmod(path.parent.stat().st_mode & READ_BY_ALL)  # for all who can read the folder
        except OSError as error:
            raise unwritable(path.parent, error) from None
