"""A user's kernel as a PyTorch operator."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Sequence
from functools import cache, update_wrapper
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.compiler.link import ptx
from tir_kernels.compiler.stages import emit_code, emit_tir
from tir_kernels.lang.declaration import Declaration, declare
from tir_kernels.lang.signature import Argument, parse
from tir_kernels.lang.tilings import Tiling
from tir_kernels.ops import checks
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import autocast_dtype, cast, in_vectors, one_pass
from tir_kernels.runtime.targets import Target, arch_for
from tir_kernels.specs import CARDS, Spec

FORMS = ("definition", "tir", "cuda", "ptx")
LONGEST_NAME = 64  # it goes into file names


def kernel(
    signature: str, tiling: Tiling, *, reference: Callable[..., Any] | None = None, name: str | None = None
) -> Callable[[Callable[..., None]], "OwnKernel"]:
    """Makes an operator of a definition, which takes `config` and the signature's arguments by name.

    signature: the inputs and outputs, such as "x[*M, K], w[N, K], scale[N]: float32, alpha: float -> y[*M, N]".
    tiling: the configs and schedules, from `gemm_tiling` or `row_tiling`.
    reference: the same function in plain PyTorch, against which `tir-kernels tune` checks its candidates.
    name: for lists of kernels and the commands. The default is the definition's.
    """
    parsed = parse(signature)
    if not isinstance(tiling, Tiling):
        raise TypeError(f"tiling is {tiling!r}; it must be what lang.gemm_tiling() or lang.row_tiling() gives")
    if unknown := [size for size in tiling.sizes if size not in parsed.sizes]:
        raise ValueError(f"the tiling goes by the size {unknown[0]}, and the signature has {', '.join(parsed.sizes)}")

    def decorate(definition: Callable[..., None]) -> OwnKernel:
        label, names = name or definition.__name__, [argument.name for argument in parsed.arguments]
        if not re.fullmatch(r"[a-z][a-z0-9_]*", label) or len(label) > LONGEST_NAME:
            raise ValueError(f"the name is {label!r}; it must be up to {LONGEST_NAME} lower-case letters, digits and _")
        try:
            inspect.signature(definition).bind(**dict.fromkeys(["config", *names]))
        except TypeError as error:
            raise TypeError(f"{label} must take config, {', '.join(names)}: {error}") from None
        file = getattr(inspect.getmodule(definition), "__file__", None)
        declaration = Declaration(label, parsed, definition, tiling, reference and (lambda: reference), file)
        declare(declaration)
        return update_wrapper(operator_for(declaration), definition, updated=())  # type: ignore[return-value]

    return decorate


@cache
def operator_for(declaration: Declaration) -> "OwnKernel":
    return OwnKernel(declaration)


class OwnKernel:
    """Call it with the signature's inputs. It gives the output, or a tuple of several."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration, self.inputs = declaration, declaration.signature.inputs
        self.outputs, self.names = declaration.signature.outputs, [argument.name for argument in self.inputs]
        self.is_lowered = [bool(argument.axes) and argument.dtype is None for argument in self.inputs]  # by autocast
        # PyTorch takes a name once, and a notebook may run a definition again.
        numbered = (f"own_{declaration.name}_{number}" for number in itertools.count(2))
        options = itertools.chain([f"own_{declaration.name}"], numbered)
        name = next(each for each in options if not hasattr(torch.ops.tir_kernels, each))
        types = (
            "Tensor" if each.axes else {"float": "float", "int": "SymInt"}[str(each.dtype)] for each in self.inputs
        )
        inputs = ", ".join(f"{kind} arg_{each}" for kind, each in zip(types, self.names, strict=True))
        schema = f"{name}({inputs}) -> ({', '.join('Tensor' for _ in self.outputs)})"
        self.operator = Operator(schema, self.compute, self.allocate)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != len(self.names):
            rest = self.names[len(arguments) :]
            if len(arguments) > len(self.names) or sorted(named) != sorted(rest):
                given = ", ".join([f"{len(arguments)} arguments", *named])
                raise TypeError(f"{self.declaration.name} takes {', '.join(self.names)}, and is given {given}")
            arguments = (*arguments, *(named[name] for name in rest))
        if torch._C._is_any_autocast_enabled():
            pairs = zip(arguments, self.is_lowered, strict=True)
            arguments = tuple(cast(x, autocast_dtype(x)) if is_lowered else x for x, is_lowered in pairs)
        return self.operator(*arguments)

    def register_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """backward(*the outputs' gradients, *the inputs) gives a gradient, or None, for each input."""

        def save(ctx: Any, inputs: Sequence[Any], outputs: Any) -> None:
            ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
            ctx.scalars = [None if isinstance(x, Tensor) else x for x in inputs]

        def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            inputs = [scalar if x is None else x for x, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)]
            if any(grad is None for grad in grads):  # nothing used that output
                outputs = self.allocate(*inputs)
                grads = tuple(y.zero_() if grad is None else grad for y, grad in zip(outputs, grads, strict=True))
            result = backward(*grads, *inputs)
            result = result if isinstance(result, tuple | list) else (result,)
            if len(result) != len(inputs):
                raise ValueError(f"the backward pass gave {len(result)} values, for the inputs {', '.join(self.names)}")
            return tuple(result)

        self.operator.differentiate(save, differentiate)
        return backward

    def source(self, form: str, *inputs: Any, card: str | None = None) -> str:
        """The "definition", scheduled "tir", "cuda" or "ptx" of the kernel that these inputs take. It needs no GPU.

        Inputs on the meta device will do. The card is that of the inputs, or else an A100.
        """
        checks.choice("form", form, FORMS)
        checks.choice("card", card, (None, *CARDS))
        first, spec, sizes, _ = self.checked(inputs)
        if card is None and first.is_cuda:
            target = runtime.target_of(first.device)
        else:
            target = Target(CARDS[card or "A100"], arch_for(CARDS[card or "A100"]))
        chosen = target.choose(spec, tuple(sizes.values()))
        if form in ("definition", "tir"):
            return emit_tir(chosen, scheduled=form == "tir")
        cuda = emit_code(chosen).decode()
        return cuda if form == "cuda" else ptx(cuda, chosen.arch)

    def checked(self, inputs: Sequence[Any]) -> tuple[Tensor, Spec, dict[str, int], dict[str, Sequence[int]]]:
        """The first tensor, the spec, the sizes by name, and the dimensions that each size with a * stands for."""
        if len(inputs) != len(self.inputs):
            raise TypeError(f"{self.declaration.name} takes {', '.join(self.names)}, and is given {len(inputs)} inputs")
        first, typed = None, None
        sizes: dict[str, int] = {}
        leading: dict[str, Sequence[int]] = {}
        for argument, x in zip(self.inputs, inputs, strict=True):
            if argument.axes is None:
                check_scalar(argument, x)
                continue
            accepted = checks.FLOATS if typed is None else (typed.dtype,)
            checks.tensor(argument.name, x, (getattr(torch, argument.dtype),) if argument.dtype else accepted, first)
            first, typed = x if first is None else first, x if typed is None and not argument.dtype else typed
            for axis, size in zip(argument.axes, flat_shape(argument, x), strict=True):
                if sizes.setdefault(axis, size) != size:
                    raise checks.bad_shape(argument.name, x, f"be {argument}, with {axis} = {sizes[axis]}")
            if argument.flattens:
                leading.setdefault(argument.axes[0], x.shape[: x.ndim - len(argument.axes) + 1])
        assert first is not None  # an output's sizes are those of some input
        fields = ("float32",) if typed is None else (checks.NAMES[typed.dtype], one_pass(typed))
        return first, self.declaration.kind.spec_type(*fields), sizes, leading

    def allocate(self, *inputs: Any) -> Any:
        first, spec, sizes, leading = self.checked(inputs)
        outputs = []
        for output in self.outputs:
            lead, *rest = output.axes or ()
            shape = *(leading[lead] if output.flattens else [sizes[lead]]), *(sizes[axis] for axis in rest)
            outputs.append(first.new_empty(shape, dtype=getattr(torch, output.dtype or spec.dtype)))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def compute(self, *inputs: Any) -> Any:
        (first, spec, sizes, _), result = self.checked(inputs), self.allocate(*inputs)
        outputs = [runtime.scratch(y) for y in (result if isinstance(result, tuple) else (result,))]
        if all(y.numel() for y in outputs):
            checks.lengths(f"the sizes {', '.join(sizes)}", *sizes.values())
            values = {f"size_{name}": size for name, size in sizes.items()}
            for argument, x in zip(self.declaration.signature.arguments, (*inputs, *outputs), strict=True):
                values[f"arg_{argument.name}"] = for_kernel(argument, x, argument in self.outputs)
            runtime.select(spec, tuple(sizes.values()), first.device)(**values)
        elif any(y.numel() for y in outputs):
            raise ValueError(f"the sizes are {sizes}; either all outputs must be empty, or none")
        return result


def check_scalar(argument: Argument, x: Any) -> None:
    checks.number(argument.name, x)
    if argument.dtype == "int" and not (isinstance(x, int | torch.SymInt) and -(2**31) <= x < 2**31):
        raise ValueError(f"{argument.name} is {x}; it must be an integer that fits 32 bits")


def flat_shape(argument: Argument, x: Tensor) -> tuple[int, ...]:
    """The tensor's shape as the kernel sees it."""
    extra = x.ndim - len(argument.axes or ())
    if extra != 0 and not (argument.flattens and extra >= -1):
        raise checks.bad_shape(argument.name, x, f"be {argument}")
    return math.prod(x.shape[: extra + 1]), *x.shape[extra + 1 :]


def for_kernel(argument: Argument, x: Any, is_output: bool) -> Any:
    if argument.axes is None:
        return float(x) if argument.dtype == "float" else x
    x = x.reshape(flat_shape(argument, x))
    x = x.view(torch.uint8) if x.dtype == torch.bool else x
    if not x.numel():  # the launcher wants a pointer, and a load gives zeros beyond the edges anyway
        x = x.new_zeros([max(size, 1) for size in x.shape])
    return x if is_output or x.ndim == 1 else in_vectors(x)
