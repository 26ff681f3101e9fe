"""An operator's derivatives, as one autograd function that serves eager calls, the dispatcher and `torch.func`.

`torch.library.register_autograd` would not do. It drops a tangent without a word, `torch.func` cannot transform it,
and it takes several times as long as the kernels of a small call.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from tir_kernels.ops.replay import Passes, replayed_backward


class Derivatives:
    """Holds three functions, of which the last two refuse until they are replaced.

    save(ctx, inputs, outputs) keeps what the backward pass needs, as an autograd function's `setup_context` does.
    backward(ctx, *grads) gives the gradients of the leading inputs; the other inputs get None. Of several outputs,
        those that nothing used have a gradient of None.
    tangent(inputs, tangents) gives the outputs' tangents. An input that has no tangent has None.

    `apply(*inputs, passes)` computes the outputs by `passes`, and records them for autograd.
    """

    def __init__(self, overload: Any) -> None:
        self.overload = overload
        self.save: Callable[..., None] = lambda ctx, inputs, outputs: None
        self.backward: Callable[..., Any] = self.refuse_backward
        self.tangent: Callable[..., Any] = self.refuse_tangent
        self.replay_backward = False
        self.defaults = [argument.default_value for argument in overload._schema.arguments]
        no_gradients = (None,) * (len(overload._schema.arguments) + 1)  # one more for `passes`

        def forward(ctx: Any, *arguments: Any) -> Any:
            inputs, passes = arguments[:-1], arguments[-1]
            outputs = passes.forward(inputs)
            ctx.backward_plans = passes.backward_plans if self.replay_backward else None
            ctx.set_materialize_grads(False)
            self.save(ctx, inputs, outputs)
            if passes.backward_plans is None:  # the call came by the dispatcher, as all with tangents do
                ctx.save_for_forward(*(x if isinstance(x, Tensor) else None for x in inputs))
                ctx.scalar_inputs = [None if isinstance(x, Tensor) else x for x in inputs]
            return outputs

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if grads[0] is None and all(grad is None for grad in grads):
                return no_gradients
            if (known := ctx.backward_plans) is None:
                leading = self.backward(ctx, *grads)
            else:
                leading = replayed_backward(known, self.backward, ctx, grads)
            return (*leading, *no_gradients[len(leading) :])

        def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
            # PyTorch turns forward mode off here, which would make the tangent a constant to an enclosing `jvp`.
            with forward_ad._set_fwd_grad_enabled(True):
                pairs = zip(ctx.saved_tensors, ctx.scalar_inputs, strict=True)
                inputs = [scalar if x is None else forward_ad.unpack_dual(x, level=0).primal for x, scalar in pairs]
                return self.tangent(inputs, tangents[:-1])

        methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
        function: Any = type(f"tir_kernels_{overload._opname}", (torch.autograd.Function,), methods)
        function._backward_cls.apply = backward  # what the engine calls, which would look `backward` up each time
        # The C++ method. Its Python wrapper is slow, and only serves to hand the call to `torch.func`.
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        # Inside one level of `torch.func`, where since PyTorch 2.14 even that C++ method refuses a `Function`.
        self.single_level: Any = type(function.__name__, (_SingleLevelFunction,), methods)

    def dispatched(self, keys: Any, *inputs: Any) -> Any:
        """The dispatcher's autograd kernel. As with PyTorch's own, each level of `torch.func` comes here in turn."""
        inputs = (*inputs, *self.defaults[len(inputs) :])  # the dispatcher drops last arguments that have their default
        reverse_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def below_autograd(*inputs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.overload.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

        def below_this_level(*inputs: Any) -> Any:
            """An autograd function turns both modes off for its forward pass, but the enclosing levels need them."""
            with torch.set_grad_enabled(reverse_mode), forward_ad._set_fwd_grad_enabled(forward_mode):
                return below_autograd(*inputs)

        # `forward_ad._current_level` cannot rule tangents out here: a compiled graph enters a level without setting it.
        if not forward_mode and not (reverse_mode and torch._C._any_requires_grad(*inputs)):
            return below_autograd(*inputs)
        if not torch._C._are_functorch_transforms_active():
            return self.apply(*inputs, Passes(below_autograd, replay=False))
        with enable_single_level_autograd_function():
            return self.single_level.apply(*inputs, Passes(below_this_level, replay=False))

    def refuse_backward(self, ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError(f"{self.overload.name()} has no backward pass")

    def refuse_tangent(self, inputs: Any, tangents: Any) -> NoReturn:
        raise NotImplementedError(
            f"{self.overload.name()} has no forward-mode derivative, which jvp, jacfwd, hessian and dual tensors need"
        )
