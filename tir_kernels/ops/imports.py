"""Extends a part of PyTorch once the program imports it, so that programs which do not use it never pay for it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class Waiting:
    """An import hook that finds only the modules for which callbacks wait, and leaves all others to Python."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self.callbacks else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                for callback in self.callbacks.pop(name, []):
                    callback(module)

            spec.loader.exec_module = execute_and_call_back
        return spec


WAITING = Waiting()


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls callback(module) now if the module has been imported, and otherwise at the end of its import."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if callback not in WAITING.callbacks.setdefault(name, []):
        WAITING.callbacks[name].append(callback)
    if WAITING not in sys.meta_path:
        sys.meta_path.insert(0, WAITING)
