"""How a job gets to a worker, which has imported nothing of the user's program and cannot import its `__main__`."""

import importlib
import io
import pickle
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import tvm_ffi

from tir_kernels.kinds.kind import kind_of, register
from tir_kernels.specs import Spec

# What these define is sent by name. Other code is sent whole: importing its file would run the rest of that file too.
LIBRARIES = {*sys.stdlib_module_names, "cloudpickle", "numpy", "tir_kernels", "torch", "tvm", "tvm_ffi"}
FORMULAS = "tir_kernels.definitions.attention.formulas"  # imported, with TVM, by a program that defines one


def _define_formula(name: str, expressions: Any) -> None:
    formulas = importlib.import_module(FORMULAS)
    *variables, bias = expressions
    formulas.defined[name] = formulas.Traced(variables, bias)


def _preparations(spec: Spec) -> list[Callable[[], object]]:
    """The calls that teach a worker what this program has registered for the spec."""
    calls: list[Callable[[], object]] = []
    if _is_users(type(spec)):
        calls.append(partial(register, kind_of(spec)))
    name, formulas = getattr(spec, "formula", ""), sys.modules.get(FORMULAS)
    if formulas is not None and name in formulas.defined:
        traced = formulas.defined[name]
        # As one object of TVM's, or the bias would come back with variables of its own.
        calls.append(partial(_define_formula, name, tvm_ffi.convert([*traced.variables, traced.bias])))
    return calls


def _is_users(value: FunctionType | type) -> bool:
    return (value.__module__ or "").partition(".")[0] not in LIBRARIES


def _users_module(value: object) -> ModuleType | None:
    """The module that defines a function or class, if that is Python code outside LIBRARIES."""
    if not isinstance(value, FunctionType | type) or not _is_users(value):
        return None
    module = sys.modules.get(value.__module__)
    return module if str(getattr(module, "__file__", "")).endswith(".py") else None


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.specs: list[Spec] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Spec):
            self.specs.append(value)
        module = _users_module(value)
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(value)
        cloudpickle.register_pickle_by_value(module)  # for this value alone: the program may use cloudpickle too
        try:
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def dumps(job: Callable[[], object]) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(job)
    pickler.dump([call for spec in pickler.specs for call in _preparations(spec)])
    return file.getvalue()


def loads(data: bytes) -> Callable[[], object]:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    job = unpickler.load()
    for prepare in unpickler.load():
        prepare()
    return job
