"""Quantizing a module that keeps its experts in 3-D parameters, as those of transformers' experts interface do.

The module keeps its class. Each such parameter's codes go into a child, `quantized_<name>`, and the parameter becomes a
view of them. So code that finds or reads it by name, as PEFT and the module's own `forward` do, goes on working.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tir_kernels.ops.checks import FLOATS
from tir_kernels.quantization.holder import Holder
from tir_kernels.quantization.layout import Packed
from tir_kernels.quantization.tensor import LayerWeight
from tir_kernels.quantization.weight import QuantizedWeight

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
PREFIX = "quantized_"
_CONVERSIONS = {"to", "cpu", "cuda", "half", "bfloat16", "float", "double", "type"}


def is_experts(module: nn.Module) -> bool:
    return hasattr(type(module), "_apply_gate") and hasattr(module, "is_transposed")


def float_projections(module: nn.Module) -> Iterator[str]:
    """The names of the module's stacks of experts that are not yet quantized."""
    for name in PROJECTIONS if is_experts(module) else ():
        if (weight := module._parameters.get(name)) is not None and not isinstance(weight, ExpertsWeight):
            yield from [name] * (weight.ndim == 3)


def is_ordinary(module: nn.Module, name: str) -> bool:
    """Whether the parameter holds the weight itself: not another quantizer's codes, a shard or an offloaded one."""
    weight = getattr(module, name)
    return type(weight) is nn.Parameter and weight.dtype in FLOATS and "forward" not in vars(module)


def stack_of(module: Any, weight: Tensor) -> Tensor:
    """One of the module's weights as [E, N, K]."""
    return weight.mT if module.is_transposed else weight


class QuantStack(Holder):
    """Holds one projection of all experts. Calling it gives the weight, which accelerate fetches if it is offloaded."""

    is_shard = False  # of the experts or of their columns, whose other parts are on other ranks

    def forward(self) -> QuantizedWeight:
        return QuantizedWeight(Packed(*self._fields()), self._dtype)

    def extra_repr(self) -> str:
        return f"shape={list(self._quantized().shape)}, {self._quantized()._describe()}"


class ExpertsWeight(LayerWeight):
    """A frozen parameter that stands for what a `QuantStack` holds, in the shape that the float parameter had."""

    _is_param = True  # which makes it an instance of nn.Parameter

    def __new__(cls, holder: QuantStack, transposed: bool = False, *others: Any, **options: Any) -> "ExpertsWeight":
        if not isinstance(holder, QuantStack):  # accelerate moves a parameter by calling its class on the values
            raise TypeError(
                "quantized experts cannot be moved one parameter at a time, as accelerate's dispatch_model and "
                'cpu_offload do. Give from_pretrained a device_map instead, or quantize with "experts" in skip'
            )
        weight = holder._quantized()
        E, N, K = weight.shape
        shape = (E, K, N) if transposed else (E, N, K)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=weight.dtype, device=weight.device)

    def __init__(self, holder: QuantStack, transposed: bool) -> None:
        self._holder, self._transposed, self._store = holder, transposed, holder._overwrite

    @property
    def _packed(self) -> Packed:  # type: ignore[override]
        return self._holder._quantized()._packed

    @property
    def _dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._holder._dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.size()

    # The wrapper itself stays on the device where it was made, while its holder moves.
    is_meta = property(lambda self: self.device.type == "meta")
    is_cpu = property(lambda self: self.device.type == "cpu")
    is_cuda = property(lambda self: self.device.type == "cuda")

    def element_size(self) -> int:
        """Its memory is its holder's, and counts there."""
        return 0

    itemsize = nbytes = property(element_size)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """It stays frozen when a whole model is thawed, as a quantized linear layer's weight does."""
        return self

    requires_grad = property(lambda self: False, requires_grad_)  # type: ignore[arg-type]
    to = Tensor.to

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values = QuantizedWeight.dequantize(self, dtype)
        return values.mT.contiguous() if self._transposed else values

    def _operands(self) -> tuple[Any, ...]:
        return (self.dequantize(),) if self._transposed else self._packed

    def _write(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError(f"the new weight has shape {list(values.shape)}; it must be {list(self.shape)}")
        if hasattr(values, "_empty_version") and values._empty_version == values._version:
            return  # `to_empty` has emptied the holder already, and what is in fresh memory cannot be rounded
        if not values.is_meta and torch.equal(values, self.dequantize().to(values)):
            self._holder._dtype = values.dtype  # a mere cast, such as PEFT gives every parameter
        else:
            LayerWeight(self._holder._quantized(), self._store)._write(values.mT if self._transposed else values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ExpertsWeight, (self._holder, self._transposed)

    def __deepcopy__(self, memo: Any) -> "ExpertsWeight":
        return ExpertsWeight(copy.deepcopy(self._holder, memo), self._transposed)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if args and type(own := args[0]) is ExpertsWeight:
            if name == "_has_compatible_shallow_copy_type":  # so that a module converts it by writing to `data`
                return True
            if name in ("set_", "copy_") and args[1:2] and args[1] is own:
                return own
            if func is torch.empty_like and set(kwargs) == {"device"}:
                with torch.inference_mode(False):  # or it would not count its versions
                    empty: Any = torch.empty(own.shape, dtype=own.dtype, **kwargs)
                empty._empty_version = empty._version
                return empty
            if name in _CONVERSIONS:  # a module converts its children first, so the holder has been converted already
                probe = torch.empty(0, dtype=own.dtype, device=own.device)
                if func(probe, *args[1:], **kwargs) is probe:
                    return own
            if func is torch.baddbmm and len(args) == 3 and set(kwargs) <= {"alpha"}:
                return AdaptedWeight(own._holder, own._transposed, args[1], args[2], kwargs.get("alpha", 1))
        return LayerWeight.__torch_function__(func, types, args, kwargs)


class AdaptedWeight(ExpertsWeight):
    """weight + alpha * left @ right, as PEFT applies LoRA to a parameter. The sum is made only if it is read."""

    _is_param = False

    def __init__(self, holder: QuantStack, transposed: bool, left: Tensor, right: Tensor, alpha: float) -> None:
        super().__init__(holder, transposed)
        # Rows are multiplied by the first factor, [E, K, rank], and then by the second, [E, rank, N].
        self.factors, self.alpha = (left, right) if transposed else (right.mT, left.mT), alpha

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values, (first, second) = super().dequantize(dtype), self.factors
        change = (self.alpha * first @ second).to(values.dtype)
        return values + (change if self._transposed else change.mT)

    def _operands(self) -> tuple[Any, ...]:
        return (self.dequantize(),)


def install(module: Any, name: str, weight: QuantizedWeight) -> QuantStack:
    """Puts the weight, of [E, N, K], in the place of the module's parameter of that name."""
    if not any(isinstance(x, ExpertsWeight) for x in module._parameters.values()):
        module.register_state_dict_post_hook(leave_views_out)
        module.register_load_state_dict_pre_hook(take_state)
    holder: Any = module._modules.get(PREFIX + name) or nn.Module()  # a loader may have made it, and hooked it
    holder.__class__ = QuantStack
    holder._hold(weight)
    module.add_module(PREFIX + name, holder.train(module.training))
    vars(module).pop(name, None)
    module._parameters[name] = ExpertsWeight(holder, module.is_transposed)
    return holder


def restore(module: nn.Module, name: str, values: Tensor) -> None:
    """Makes it an ordinary parameter again."""
    delattr(module, PREFIX + name)
    module._parameters[name] = nn.Parameter(values)


def views(module: Any) -> list[tuple[str, ExpertsWeight]]:
    return [(name, x) for name, x in module._parameters.items() if isinstance(x, ExpertsWeight)]


def leave_views_out(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, _ in views(module):
        state.pop(prefix + name, None)


def take_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Experts that are floats in the state become so in the model: release 0.1.0 did not quantize them."""
    for name, view in views(module):
        if prefix + name in state and f"{prefix}{PREFIX}{name}.codes" not in state:
            restore(module, name, view.dequantize())
        else:
            state.setdefault(prefix + name, view)
