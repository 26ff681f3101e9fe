"""Runs a user's function on symbolic values. It does so at every call, so no captured value can ever be stale.

Whatever the function does with captured tensors alone, such as `slopes.exp()`, is ordinary PyTorch, which autograd
sees. A tensor or a number becomes a run-time argument where it meets a symbolic value.
"""

import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.tracer import calls
from tir_kernels.ops.tracer.aten import FIXED_POWERS, UntraceableError
from tir_kernels.ops.tracer.stand_ins import StandIns, is_stand_in
from tir_kernels.specs.expression import INPUT, INTEGERS, NUMBER, REALS, SMALL

READABLE = tuple(getattr(torch, name) for name in (*INTEGERS, *REALS))
FIXED_EXPONENTS = tuple(FIXED_POWERS)
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
# By the names under which a mode sees `1 - x` and `x -= 1`.
REFLECTED = {f"__r{name}__": getattr(operator, f"__{name}__") for name in ARITHMETIC} | {"__rdiv__": operator.truediv}
IN_PLACE = {
    spelling: getattr(operator, f"__{name}__")
    for name in ARITHMETIC
    for spelling in (f"__i{name}__", f"i{name}", f"{name}_")
} | {"div_": operator.truediv, "floor_divide_": operator.floordiv, "remainder_": operator.mod}
NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


class Captures:
    """The tensors and numbers that some formulas use, by slot. Several formulas of one kernel share one of these."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.has_gradients = False  # whether the formula that is being traced may be differentiated
        self.stand_ins: StandIns | None = None  # under torch.compile

    def value(self, text: str) -> Any:
        """What the formula gets for an expression. Autograd never sees it, so `no_grad` is obeyed here."""
        if self.has_gradients and not torch.is_grad_enabled() and calls.dtype_of(text) in REALS:
            # Unlike `no_grad`, an autograd function turns forward-mode derivatives off too.
            if not torch.compiler.is_compiling() and not torch._C._is_fwd_grad_enabled():
                raise UntraceableError(
                    "calls an autograd.Function, whose own backward a kernel cannot use: write it with detach()"
                )
            text = calls.applied("detach", (), text)
        return Value(self, text) if self.stand_ins is None else self.stand_ins.add(text)

    def is_symbolic(self, x: Any) -> bool:
        if isinstance(x, tuple | list):
            return any(self.is_symbolic(each) for each in x)
        return isinstance(x, Value | Part) or (self.stand_ins is not None and is_stand_in(x))

    def number(self, value: Any, least: int = -SMALL) -> str:
        if isinstance(value, bool):
            dtype = "bool"
        elif isinstance(value, int | torch.SymInt):
            dtype = "int32" if least <= value <= SMALL else "int64"
        else:
            dtype = "float64"
        self.numbers.append(value)
        return calls.leaf(dtype, NUMBER, len(self.numbers) - 1)

    def read(self, tensor: Tensor, indices: Sequence[str]) -> str:
        if tensor.dtype not in READABLE:  # 8-bit floats and wide unsigned integers
            tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
        if tensor.device != self.device and not tensor.ndim:  # PyTorch lets a scalar on the CPU join in anywhere
            fixed = tensor.is_cpu and not tensor.requires_grad  # a fill, unlike a copy, can be part of a CUDA graph
            tensor = torch.full_like(tensor, tensor.item(), device=self.device) if fixed else tensor.to(self.device)
        if tensor.device != self.device:
            raise UntraceableError(f"indexes a tensor on {tensor.device}, which must be on {self.device}")
        if type(tensor) not in checks.PLAIN:
            checks.subclass("a tensor that a formula uses", tensor)
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return calls.read(tensor.dtype, slot, *indices)
        self.tensors.append(tensor)
        return calls.read(tensor.dtype, len(self.tensors) - 1, *indices)

    def operand(self, x: Any, role: str) -> Any:
        """An argument as `calls.applied` takes it."""
        if isinstance(x, Value):
            return x.text
        if isinstance(x, int | float | torch.SymInt | torch.SymFloat):
            if role == calls.SETTING or (role == calls.EXPONENT and x in FIXED_EXPONENTS):
                return x, isinstance(x, float)
            return self.number(x, 1 if role == calls.DIVISOR else -SMALL)
        if isinstance(x, Tensor):
            if self.stand_ins is not None and is_stand_in(x):
                return self.stand_ins.text_of(x)
            x = Part(self, x, ())
        if isinstance(x, Part):
            return self.operand(x.whole(), role)
        if isinstance(x, Real):  # NumPy's
            return self.operand(int(x) if isinstance(x, Integral) else float(x), role)
        if hasattr(x, "ndim"):  # torch.compile takes NumPy's numbers for arrays
            return self.operand(torch.as_tensor(x), role)
        if self.is_symbolic(x):
            raise UntraceableError("passes a list of values, as to stack or cat: compute with them one by one")
        return tuple(x) if isinstance(x, list) else x, False

    def call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        role = calls.role_of(function)
        if role == calls.INDEXING:
            if self.is_symbolic(arguments[0]):
                raise UntraceableError("indexes a value of no dimensions")
            return Part(self, arguments[0], ())[arguments[1]]
        if role == calls.LOOKUP:
            return self.embedding(*arguments, **keywords)
        if role == calls.CONVERSION:
            if len(arguments) == 2 and not self.is_symbolic(arguments[0]):  # a table, as in `table.type_as(score)`
                return arguments[0].to(self.device, arguments[1].dtype)
            role = calls.SETTING
        # Only the second operand is a divisor or an exponent.
        operands = [self.operand(arguments[0], role if role == calls.SETTING else calls.OPERAND)] if arguments else []
        for x in arguments[1:]:
            operands.append(self.operand(x, role))
        for name, x in keywords.items():
            operands.append(self.operand(x, calls.SETTING if name == "alpha" else role))
        return self.value(calls.applied(function, tuple(keywords), *operands))

    def embedding(
        self,
        input: Any,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Any:
        """`F.embedding`, whose row is yet to be indexed."""
        if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
            raise UntraceableError("calls an embedding with an option such as padding_idx: index its weight instead")
        return Part(self, weight, ())[input]


def is_slicing(entry: Any) -> bool:
    """Whether this entry of an index keeps or adds dimensions."""
    return entry is None or entry is Ellipsis or isinstance(entry, slice)


class Part:
    """A captured tensor with only its first indices given, as `table[h]` is in `table[h][q_idx]`."""

    def __init__(self, captures: Captures, tensor: Tensor, indices: tuple[str, ...]) -> None:
        self.captures, self.tensor, self.indices = captures, tensor, indices

    def __getitem__(self, index: Any) -> Any:
        indices, entries = self.indices, index if isinstance(index, tuple) else (index,)
        for each in entries:
            if is_slicing(each):
                return self.sliced(entries)
        for each in entries:
            operand = self.captures.operand(each, calls.OPERAND)
            if not isinstance(operand, str):
                raise UntraceableError(f"indexes a tensor by {each}, and an index must be one integer or a slice")
            indices += (operand,)
        if len(indices) > self.tensor.ndim:
            raise UntraceableError(f"gives {len(indices)} indices to a tensor of shape {list(self.tensor.shape)}")
        if len(indices) < self.tensor.ndim:
            return Part(self.captures, self.tensor, indices)
        return self.captures.value(self.captures.read(self.tensor, indices))

    def sliced(self, entries: tuple[Any, ...]) -> Any:
        """PyTorch applies the slices, and moves the dimensions that the other entries index ahead of them."""
        given = len(self.indices)
        slices = [each if is_slicing(each) else slice(None) for each in entries]
        view = self.tensor[(*[slice(None)] * given, *slices)]
        axes, indices, axis = [], [], given
        for each in entries:
            if not is_slicing(each):
                axes.append(axis)
                indices.append(each)
            axis += view.ndim - given - len(entries) + 1 if each is Ellipsis else 1
        view = view.movedim(axes, list(range(given, given + len(axes))))
        return Part(self.captures, view, self.indices)[tuple(indices)]

    def __len__(self) -> int:
        return self.tensor.shape[len(self.indices)]

    def __iter__(self) -> Iterator[Any]:
        """Python would otherwise index until an IndexError, which never comes."""
        return iter([self[n] for n in range(len(self))])

    def __bool__(self) -> bool:
        return bool(self.whole())

    def whole(self) -> Any:
        """Its one element."""
        rest = self.tensor.shape[len(self.indices) :]
        if any(size != 1 for size in rest):
            raise UntraceableError(f"computes with a tensor of shape {list(rest)}: index it down to one element")
        return self[(0,) * len(rest)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return dispatch(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.whole(), name)


class Value:
    """Stands for a tensor of no dimensions. `text` is that of the expression which computes it."""

    shape, ndim = torch.Size(), 0
    __array_ufunc__ = None  # so NumPy's numbers leave an operator to this class

    def __init__(self, captures: Captures, text: str) -> None:
        self.captures, self.text = captures, text

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, calls.dtype_of(self.text))

    @property
    def device(self) -> torch.device:
        return self.captures.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return dispatch(function, args, kwargs or {})

    def __getitem__(self, index: Any) -> NoReturn:
        raise UntraceableError("indexes a value of no dimensions")

    def overwritten(self, result: "Value") -> "Value":
        """`x += 1` changes a tensor under all of its names."""
        self.text = result.text
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("item", "tolist", "numpy"):
            self.__index__()
        if not calls.is_method(name):
            raise UntraceableError(f"asks for {name} of a value that is known only inside the kernel")
        return lambda *arguments, **keywords: self.captures.call(name, (self, *arguments), keywords)

    def __bool__(self) -> NoReturn:
        raise UntraceableError(
            "has a Python `if`, `and`, `or`, `not`, `min` or `max` on a value that is known only inside the kernel: "
            "use torch.where, & | ~, torch.minimum and torch.maximum"
        )

    def __index__(self) -> NoReturn:
        raise UntraceableError(
            "needs a Python number, for item(), a function of `math` or a list's index, of a value that is known only "
            "inside the kernel: use tensors and PyTorch's functions"
        )

    __float__ = __int__ = __index__


def dispatch(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    for argument in (*arguments, *keywords.values()):
        for x in argument if isinstance(argument, tuple | list) else (argument,):
            if isinstance(x, Value | Part):
                return x.captures.call(function, arguments, keywords)
    return function(*arguments, **keywords)


class Dispatching(torch.overrides.TorchFunctionMode):
    """Sees what a formula does with its `StandIns`."""

    def __init__(self, captures: Captures, stand_ins: StandIns) -> None:
        super().__init__()
        self.captures, self.stand_ins = captures, stand_ins

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.spelling(function), kwargs or {}
        if name == "__get__" or not self.captures.is_symbolic((*args, *kwargs.values())):  # a stand-in has its dtype
            return function(*args, **kwargs)
        if name in REFLECTED:
            return self.captures.call(REFLECTED[name], (args[1], args[0]), {})
        if name in IN_PLACE and is_stand_in(args[0]) and not kwargs:
            result = self.captures.call(IN_PLACE[name], args, {})
            self.stand_ins.overwrite(args[0], result)
            return result
        return self.captures.call(function, args, kwargs)


def define_operator(name: str, operands: int, has_reflection: bool = False) -> None:
    function = getattr(operator, f"__{name}__")
    for owner in (Value, Part):
        if operands == 1:
            setattr(owner, f"__{name}__", lambda self: self.captures.call(function, (self,), {}))
        else:
            setattr(owner, f"__{name}__", lambda self, other: self.captures.call(function, (self, other), {}))
        if has_reflection:
            setattr(owner, f"__r{name}__", lambda self, other: self.captures.call(function, (other, self), {}))


def define_in_place(name: str) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(Value, f"__i{name}__", lambda self, other: self.overwritten(function(self, other)))


for _name in ("neg", "pos", "abs", "invert"):
    define_operator(_name, 1)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    define_operator(_name, 2)
for _name in ARITHMETIC:
    define_operator(_name, 2, has_reflection=True)
    define_in_place(_name)


def trace(function: Callable[..., Any], name: str, inputs: Sequence[str], result: str, captures: Captures) -> str:
    """The text of the expression for a function of scalars of the dtypes `inputs`, cast to the dtype `result`.

    `name` is the argument that the user passed the function as. What the function captured is added to `captures`.
    """
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}; it must be a function of {len(inputs)} arguments")
    captures.has_gradients = torch.is_grad_enabled() and result in REALS
    captures.stand_ins = StandIns(captures.device) if torch.compiler.is_dynamo_compiling() else None
    try:
        values = [captures.value(calls.leaf(dtype, INPUT, slot)) for slot, dtype in enumerate(inputs)]
        if captures.stand_ins is not None:
            with Dispatching(captures, captures.stand_ins):
                value = function(*values)
        else:
            value = function(*values)
        text = captures.operand(value, calls.OPERAND)
    except UntraceableError as error:
        raise ValueError(f"{name} {error}{users_line(error)}") from None
    if not isinstance(text, str):
        raise TypeError(f"{name} gave {value!r}; it must give a tensor of one element")
    if result == "bool" and calls.dtype_of(text) != "bool":
        raise TypeError(f"{name} gave a {calls.dtype_of(text)}; it must give a bool")
    return calls.converted(text, result)


def users_line(error: Exception) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(NOT_THE_USERS)]
    own = [each for each in frames if "concurrent/futures" not in each.filename]
    return f'\n  File "{own[-1].filename}", line {own[-1].lineno}\n    {own[-1].line}' if own else ""
