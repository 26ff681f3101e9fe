"""The targets that only tests use."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from tests import CACHE
from tests.simulator.emulator import Emulated
from tir_kernels import runtime
from tir_kernels.compiler.parameters import parameters_in
from tir_kernels.compiler.stages import emit_code
from tir_kernels.compiler.store import Store
from tir_kernels.specs import CARDS, Config, Kernel

SOURCES = Store(CACHE / "sources")
_emulated = cache(Emulated)


def source_of(kernel):
    """A kernel's CUDA, emitted once for each state of the compiler."""
    if not SOURCES.has(kernel, ".cu"):
        SOURCES.folder.mkdir(parents=True, exist_ok=True)
        SOURCES.write(kernel, ".cu", emit_code(kernel))
    return SOURCES.read(kernel, ".cu").decode()


@dataclass(frozen=True)
class Simulator(runtime.Target):
    mutate: Callable[[str], str] = str

    def build(self, kernels):
        """Each is built when it is loaded: tests run few of a spec's kernels."""

    def load(self, kernel, spec):
        source = self.mutate(source_of(kernel))
        emulated = _emulated(source, self.card.shared_bytes, self.card.multiprocessors, kernel.arch)
        return runtime.Module(emulated["main"], parameters_in(source.encode()))


def simulated(card=None, *, arch="sm_80", multiprocessors=None, mutate=str):
    """CPU tensors run the `arch` kernels chosen for `card`: by default an A100, or an H200 for sm_90a.

    With few `multiprocessors`, persistent kernels wrap on small problems. Each kernel's source passes through `mutate`.
    """
    card = card or CARDS["H200" if arch == "sm_90a" else "A100"]
    return runtime.using(
        Simulator(replace(card, multiprocessors=multiprocessors or card.multiprocessors), arch, mutate)
    )


@dataclass(frozen=True)
class Forced(runtime.Target):
    inner: runtime.Target
    config: Config
    spec_type: type
    used: list = field(compare=False)

    def choose(self, spec, sizes):
        if not (isinstance(spec, self.spec_type) and isinstance(self.config, spec.config_type)):
            return self.inner.choose(spec, sizes)
        self.used.append(Kernel(spec, self.config, self.arch))
        return self.used[-1]

    def build(self, kernels):
        self.inner.build(kernels)

    def load(self, kernel, spec):
        return self.inner.load(kernel, spec)


@contextmanager
def forced(config, spec_type=object):
    """On the simulator and the GPU, every spec (of `spec_type`) that takes this type of config gets this one.

    Yields the kernels that were forced, and fails if there were none.
    """
    used = []
    with ExitStack() as stack:
        for name in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
            inner = runtime.target_of(torch.device(name))
            if inner.arch != "cpu":
                stack.enter_context(runtime.using(Forced(inner.card, inner.arch, inner, config, spec_type, used), name))
        yield used
    assert used, f"no kernel took {config}"
