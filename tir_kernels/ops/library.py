"""Registers operators with PyTorch, and calls them without its dispatcher wherever nothing would notice."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tir_kernels.ops import checks, replay
from tir_kernels.ops.batching import Rule, one_by_one
from tir_kernels.ops.derivatives import Derivatives
from tir_kernels.ops.imports import when_imported
from tir_kernels.ops.shortcuts import step
from tir_kernels.runtime import plans

LIBRARY = torch.library.Library("tir_kernels", "DEF")


class Operator:
    """`torch.ops.tir_kernels.<name>`. A bare name gets the schema of the function's annotations.

    `function` computes the outputs, and `fake` only allocates them. Calls of `function` are replayed where they can
    be, so it must keep to what `replayed`, `runtime.scratch` and `plans.logged` ask. With no more said, the operator
    refuses to be differentiated, and `vmap` calls it once for each sample.
    """

    def __init__(self, schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
        schema += "" if "(" in schema else torch.library.infer_schema(function, mutates_args=())
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.function, self.overload = function, getattr(torch.ops.tir_kernels, name).default
        self.derivatives = Derivatives(self.overload)
        self.parameters = [parameter.name for parameter in self.overload._schema.arguments]
        self.batching_rule: Rule | None = None
        LIBRARY.impl(name, self.dispatched, "CompositeExplicitAutograd")
        LIBRARY.impl(name, self.derivatives.dispatched, "Autograd", with_keyset=True)
        torch.library.register_fake(self.overload, fake, lib=LIBRARY)
        torch.library.register_vmap(self.overload, self.batched, lib=LIBRARY)

    def differentiate(
        self,
        save: Callable[..., None],
        backward: Callable[..., Any],
        tangent: Callable[..., Any] | None = None,
        *,
        replay_backward: bool = False,
    ) -> None:
        """Gives the operator its derivatives. `Derivatives` says what each function takes and returns.

        The operators that `backward` calls are always replayed. With `replay_backward` all of it is one plan, which is
        quicker. It may then change no operator's output in place, and read no setting but the deterministic mode.
        """
        self.derivatives.save, self.derivatives.backward = save, backward
        self.derivatives.replay_backward = replay_backward
        if tangent is not None:
            self.derivatives.tangent = tangent

    def batch(self, rule: Rule) -> None:
        """Gives `vmap` a way to do all samples in one call."""
        self.batching_rule = rule

    def count_flops(self, formula: Callable[..., int]) -> None:
        """Tells `FlopCounterMode` that a call takes formula(*arguments) operations."""

        def register(flop_counter: Any) -> None:
            decorator = flop_counter.register_flop_formula(self.overload.overloadpacket, get_raw=True)
            decorator(lambda *arguments, out_val: formula(*arguments))

        when_imported("torch.utils.flop_counter", register)  # importing it here would import Triton, which is slow

    def __call__(self, *arguments: Any) -> Any:
        """The dispatcher costs more than a launch, so a call goes through it only if something there has to see it."""
        if is_compiling():
            form = None
        elif not replay.is_observed():
            form, training = replay.form_of(self, arguments)
        elif replay.has_only_default_device():
            return replay.without_default_device(self, *arguments)
        else:
            form = None
        if form is None:
            may_be_sharded()
            return self.overload(*arguments)
        if not training:
            return replay.by_plan(form, self.function, arguments)
        if (passes := plans.PLANS.get(form)) is None:
            plans.keep(form, passes := replay.Passes(self.function))
        return step(self.derivatives.apply, *arguments, passes)

    def dispatched(self, *arguments: Any) -> Any:
        """What the dispatcher ends in. An exported program comes here without the public functions' checks."""
        for parameter, x in zip(self.parameters, arguments, strict=False):
            if type(x) not in checks.PLAIN and isinstance(x, Tensor):
                checks.subclass(parameter, x)
        return replay.replayed(self.function, *arguments)

    def batched(self, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        dims = [dim if isinstance(dim, int) else None for dim in dims]
        arguments = tuple(x if dim is None else x.movedim(dim, 0) for x, dim in zip(arguments, dims, strict=True))
        is_batched = [dim is not None for dim in dims]
        outputs = self.batching_rule(info.batch_size, is_batched, *arguments) if self.batching_rule else None
        if outputs is None:
            outputs = one_by_one(self.overload, info.batch_size, is_batched, arguments)
        return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0


def may_be_sharded() -> bool:
    """Whether the program uses DTensor, which then learns our rules. Importing it for all would slow every start."""
    if used := "torch.distributed.tensor" in sys.modules:
        importlib.import_module("tir_kernels.ops.sharding")
    return used


# Tells `torch.compile` to run the function and not trace it. `torch.compiler.assume_constant_result` sets the same
# attribute, but imports the whole compiler to do so.
may_be_sharded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
