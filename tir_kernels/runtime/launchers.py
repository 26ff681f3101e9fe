"""A loaded module, and the launcher that passes it its arguments by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tvm_ffi

from tir_kernels.compiler.parameters import parameters_in
from tir_kernels.runtime import plans
from tir_kernels.specs import Kernel


class Module(NamedTuple):
    function: Callable[..., object]
    parameters: tuple[str, ...] | None = None  # None for a stand-in, which launches nothing and takes anything


def load_module(path: Path) -> Module:
    """tvm-ffi passes tensors by DLPack, and the module takes their device and PyTorch's current stream there."""
    return Module(tvm_ffi.load_module(path)["main"], parameters_in(path.read_bytes()))


class Launcher:
    """Call it with the arguments that the kernel's definition declares. One that is None counts as not given.

    A plan keeps them in the module's order, so a call that is replayed never looks at a name.
    """

    def __init__(self, kernel: Kernel, module: Module) -> None:
        self.kernel, self.parameters, self.function = kernel, module.parameters, plans.logged(module.function)
        self.config: Any = kernel.config  # of its spec's `config_type`

    def __call__(self, **arguments: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        names = given if self.parameters is None else self.parameters
        if len(given) != len(names) or not all(map(given.__contains__, names)):
            faults = [f"{name} is missing" for name in names if name not in given]
            faults += [f"it has no parameter {name}" for name in given if name not in names]
            raise TypeError(f"{self.kernel} cannot be launched: {'; '.join(faults)}")
        self.function(*map(given.__getitem__, names))
