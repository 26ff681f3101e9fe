"""What a PyTorch function does, in the operations of an `Expression`: found by running it and watching ATen.

So type promotion, default arguments, composite functions and derivatives are PyTorch's own. This is what `make_fx`
does, without the seconds that it takes to import PyTorch's compiler.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from tir_kernels.specs.expression import (
    ARITY,
    COMPARISONS,
    CONSTANT,
    INPUT,
    INTEGERS,
    MATHEMATICS,
    NUMBER,
    READ,
    REALS,
    Builder,
    Expression,
    Node,
    parse,
)

Result = TypeVar("Result")
FIXED_POWERS: dict[float, Callable[[Tensor], Tensor]] = {  # multiplications in place of pow's tens of instructions
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: torch.sqrt,
}
# Where a function has a corner, its derivative is a convention, and PyTorch 2.14 changed two. A value that equals the
# Python number which clamps it gets no gradient, and fmax and fmin share theirs out in a tie, as maximum does.
HAS_NEW_CORNERS = torch.__version__ >= "2.14"
CLAMPS = {"clamp_min": torch.le, "clamp_max": torch.ge}  # whether a value has reached the bound


class UntraceableError(NotImplementedError):
    """Its message says what a formula does that no kernel can."""


def name_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in (*INTEGERS, *REALS):
        raise UntraceableError(f"makes a value of {dtype}")
    return name


def widened(dtype: str) -> str:
    """Arithmetic on 16-bit floats is done in float32, and its results are not rounded."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def divide(a: Tensor, b: Any, rounding_mode: str) -> Tensor:
    if rounding_mode == "floor":
        return torch.floor_divide(a, b)
    return (a / b).trunc() if torch.result_type(a, b).is_floating_point else (a - torch.fmod(a, b)) // b


def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def ignoring_nan(a: Tensor, b: Tensor, takes_a: Tensor) -> Tensor:
    """fmax or fmin."""
    chosen = torch.where(takes_a | b.isnan(), a, b)
    return torch.where(a == b, torch.maximum(a, b), chosen) if HAS_NEW_CORNERS else chosen


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """The branch that is not taken is kept finite, or the derivative would be 0 times infinity."""
    is_linear = x * beta > threshold
    return torch.where(is_linear, x, torch.where(is_linear, 0, x * beta).exp().log1p() / beta)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    """In units of the larger, whose square could overflow. The result does not depend on the unit."""
    larger = torch.maximum(a.abs(), b.abs()).detach()
    unit = torch.where((larger > 0) & (larger < math.inf), larger, 1)
    return unit * ((a / unit) ** 2 + (b / unit) ** 2).sqrt()


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":  # as a sigmoid, since 1 + tanh cancels where x is negative
        return x * torch.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * (torch.erf(x * math.sqrt(0.5)) + 1)


# ATen's operators in terms of ours. Any other is left to PyTorch's decompositions, some of which are slow to import.
REWRITTEN: dict[str, Callable[..., Tensor]] = {
    "rsub": lambda a, b, alpha=1: torch.add(-a, b) if alpha == 1 else -a * alpha + b,
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "clamp": clamp,
    "hardtanh": lambda x, low=-1.0, high=1.0: torch.where(x <= low, low, torch.where(x >= high, high, x)),
    "relu": lambda x: torch.where(x <= 0, 0, x),
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": gelu,
    "softplus": softplus,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "sgn": torch.sign,
    "signbit": lambda x: (x < 0) | (1 / x < 0),  # the quotient tells -0.0 from 0.0
    "fmax": lambda a, b: ignoring_nan(a, b, a >= b),
    "fmin": lambda a, b: ignoring_nan(a, b, a <= b),
    "hypot": hypot,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "logical_not": lambda x: ~x.bool(),
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_or": lambda a, b: a.bool() | b.bool(),
    "logical_xor": lambda a, b: a.bool() ^ b.bool(),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
}
RENAMED = {"__lshift__": "bitwise_left_shift", "__rshift__": "bitwise_right_shift", "true_divide": "div"}
CASTS = ("_to_copy", "convert_element_type")
COPIES = ("clone", "lift_fresh_copy")
FILLS = ("zeros", "ones", "full", "scalar_tensor", "empty")  # and their `new_` and `_like` forms


def is_same_value(result: Any, source: Tensor) -> bool:
    """To ATen, all that may be a view is one. But `to` copies for another dtype, and `view` may reinterpret bits."""
    return isinstance(result, Tensor) and (result.data_ptr(), result.dtype) == (source.data_ptr(), source.dtype)


class Recorder(TorchDispatchMode):
    """Adds a node for each operator that runs on its stand-ins, which are tensors of one element."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = Builder()
        # By address, which views and autograd's saved copies share. Holding the tensor keeps its address from reuse.
        self.known: dict[int, tuple[int, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # hiding this class from Dynamo would import Dynamo

    def stand_in(self, place: int, dtype: str | None = None, *, is_number: bool = False) -> Tensor:
        """A value has one dimension and a number has none, which gives them the ranks that they have in promotion."""
        dtype = dtype or self.builder.nodes[place].dtype
        return self.note(torch.ones(() if is_number else (1,), dtype=getattr(torch, dtype)), place)

    def note(self, tensor: Tensor, place: int) -> Tensor:
        self.known[tensor.data_ptr()] = place, tensor
        return tensor

    def place(self, x: Any, dtype: str | None = None) -> int:
        """Of a tensor's node, or of a constant's, cast to `dtype`."""
        if isinstance(x, Tensor) and x.data_ptr() in self.known:
            place, _ = self.known[x.data_ptr()]
            return self.builder.cast(place, dtype) if dtype else place
        dtype = dtype or widened(name_of(x.dtype))
        return self.builder.constant(x.item() if isinstance(x, Tensor) else x, dtype)

    def is_number(self, x: Any) -> bool:
        """Whether the user's function has a Python number here."""
        return not isinstance(x, Tensor) or self.builder.nodes[self.place(x)].operation == NUMBER

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        name = RENAMED.get(name, name.removesuffix("_"))  # the backward formulas work in place
        if name == "_local_scalar_dense":  # as when a function is given a value for one of its settings
            raise UntraceableError("needs a Python number or bool of a value that is known only inside the kernel")
        result = func(*args, **kwargs) if func.is_view or name == "result_type" else None
        if name == "result_type" or (func.is_view and is_same_value(result, args[0])):
            return result
        place = self.rewritten(name, args, kwargs)
        result = func(*args, **kwargs)
        if place is None and isinstance(result, Tensor) and result.numel() == 1:
            place = self.primitive(name, args, kwargs, name_of(result.dtype))
        if place is None:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
                if func in decomposition_table:
                    return decomposition_table[func](*args, **kwargs)
            raise UntraceableError(f"needs {func}, which is no elementwise function that a kernel has")
        if name.removeprefix("new_").removesuffix("_like") in FILLS:
            place = self.builder.constant(result.item(), widened(name_of(result.dtype)))
        return self.note(result.fill_(1), self.builder.cast(place, widened(name_of(result.dtype))))

    def rewritten(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
        """The result's place, for an operator that is written in terms of others here."""
        with self:
            if name in REWRITTEN:
                result = REWRITTEN[name](*args, **kwargs)
            elif name in CLAMPS and HAS_NEW_CORNERS and args[0].is_floating_point() and self.is_number(args[1]):
                x, bound = args  # a number's stand-in is a tensor, and would get a tensor's convention
                result = torch.where(CLAMPS[name](x, bound) | (bound != bound), bound, x)
            elif name == "div" and kwargs.get("rounding_mode"):
                result = divide(*args, **kwargs)
            elif name in ("add", "sub") and (alpha := (*args[2:], kwargs.get("alpha", 1))[0]) != 1:
                result = getattr(torch, name)(args[0], args[1] * alpha)
            elif name == "pow" and not isinstance(args[1], Tensor) and args[1] in FIXED_POWERS:
                result = FIXED_POWERS[args[1]](args[0].to(torch.result_type(*args)))
            else:
                return None
        return self.place(result)

    def primitive(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: str) -> int | None:
        builder = self.builder
        if name.removeprefix("new_").removesuffix("_like") in FILLS:
            return builder.constant(0, widened(dtype))  # its value is known once it has run
        if name in COPIES:
            return self.place(args[0])
        if name in CASTS:  # one to 16 bits does round
            return builder.cast(self.place(args[0], "float32" if dtype != widened(dtype) else dtype), dtype)
        if name not in ARITY or len(args) < ARITY[name] or kwargs.get("decimals"):
            return None
        args, dtype = args[: ARITY[name]], widened(dtype)
        if name == "where":
            return builder.add(dtype, name, self.place(args[0], "bool"), *(self.place(x, dtype) for x in args[1:]))
        common = widened(name_of(torch.result_type(args[0], args[-1]))) if name in (*COMPARISONS, "isnan") else dtype
        operands = [self.place(x, common) for x in args]
        if common in INTEGERS and name in (*MATHEMATICS, "isnan"):  # the floor of an integer, say
            return builder.constant(False, "bool") if name == "isnan" else operands[0]
        if name == "mul" and (one := builder.constant(1, dtype)) in operands:  # autograd starts from a gradient of 1
            return operands[operands[0] == one]
        return builder.add(dtype, name, *operands)


def undisturbed(job: Callable[[], Result]) -> Result:
    """A new thread has none of the caller's modes, transforms, autocast, default device or hooks on saved tensors."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(job).result()


def run_node(node: Node, operands: Sequence[Tensor]) -> Tensor:
    """An operation, by PyTorch."""
    if node.operation == "cast":
        return operands[0].to(getattr(torch, node.dtype))
    return getattr(torch, node.operation)(*operands)


def evaluate(
    expression: Expression, inputs: Sequence[Tensor], tensors: Sequence[Tensor] = (), numbers: Sequence[Any] = ()
) -> list[Tensor]:
    """The outputs for whole tensors of inputs, by PyTorch."""
    values: list[Tensor] = []
    for node in expression.nodes:
        operands, dtype = [values[operand] for operand in node.operands], getattr(torch, node.dtype)
        if node.operation == INPUT:
            values.append(inputs[node.slot].to(dtype))
        elif node.operation == READ:
            values.append(tensors[node.slot][tuple(operands)])
        elif node.operation in (NUMBER, CONSTANT):
            value = numbers[node.slot] if node.operation == NUMBER else node.constant
            values.append(torch.tensor(value, dtype=dtype, device=inputs[0].device))
        else:
            values.append(run_node(node, operands))
    return [values[output] for output in expression.outputs]


@lru_cache(maxsize=1024)
def differentiate(text: str, inputs: tuple[int, ...] = (), tensors: tuple[int, ...] = ()) -> str:
    """An expression with the same nodes first and more outputs: the value, then its derivatives.

    There is one by each of these slots of inputs, then one by each READ of these slots of tensors, in the reads' order.
    """
    expression = parse(text)
    reads = [place for place in expression.places(READ) if expression.nodes[place].slot in tensors]
    return str(undisturbed(lambda: with_derivatives(expression, [*map(expression.input, inputs), *reads])))


def with_derivatives(expression: Expression, by: Sequence[int | None]) -> Expression:
    recorder, values = Recorder(), list[Tensor]()
    places, (output,) = recorder.builder.include(expression), expression.outputs
    for place, node in enumerate(expression.nodes):
        if node.operation in (INPUT, NUMBER, CONSTANT, READ):
            value = recorder.stand_in(places[place], widened(node.dtype))
            values.append(value.requires_grad_(place in by and value.is_floating_point()))
            continue
        # Rounding to 16 bits passes its gradient on as it is. Autograd would round that too.
        value = run_node(node._replace(dtype=widened(node.dtype)), [values[operand] for operand in node.operands])
        if node.operation == "floor_divide":  # its derivative is 0, for which autograd has no formula
            value = value.detach()
        if value.data_ptr() in recorder.known:
            value = value.clone()
        value.data.fill_(1)  # a stand-in that came out as 0 could not divide
        values.append(recorder.note(value, places[place]))
    leaves = [place for place in by if place is not None and values[place].requires_grad]
    leaves = leaves if values[output].requires_grad else []
    with recorder:
        seed = torch.ones_like(values[output])
        # `torch.autograd.grad` would import SymPy, to compare the seed's shape.
        engine, wanted = torch.autograd.Variable._execution_engine, tuple(values[place] for place in leaves)
        found = engine.run_backward((values[output],), (seed,), False, False, wanted, True, False) if leaves else ()
    slopes = {place: recorder.place(x, "float32") for place, x in zip(leaves, found, strict=True) if x is not None}
    zero = recorder.builder.constant(0, "float32")
    return recorder.builder.finish([places[output], *(zero if at is None else slopes.get(at, zero) for at in by)])
