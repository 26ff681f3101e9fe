"""A layer's weight as a tensor, for code that was written for nn.Linear and reads or writes `layer.weight`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tir_kernels.quantization.checks import Options
from tir_kernels.quantization.layout import Packed, is_distributed, pack
from tir_kernels.quantization.rounding import round_to_nearest
from tir_kernels.quantization.values import exponents_above, scale_values
from tir_kernels.quantization.weight import QuantizedWeight, linear_with

# A change of less than half a step rounds back to the old code. At 4 bits that is nearly all that a LoRA adapter has
# learnt, so a merge would quietly give back the base model. The steps of 8 bits are 16 times finer.
REWRITTEN_BITS = 8
# These ask nothing of the values, so the wrapper answers them itself. "__get__" is any property that we do not define.
_METADATA = {"__get__", "__len__", "__hash__", "dim", "size", "numel", "nelement", "stride", "element_size"}
_METADATA |= {"is_contiguous", "is_floating_point", "is_complex", "get_device"}
_VIEWS = ("T", "mT", "H", "mH", "real")  # the properties that do hold values


class LayerWeight(QuantizedWeight, Tensor):  # type: ignore[misc, override]
    """A tensor with no memory of its own. Reading it dequantizes a copy, and writing to it quantizes the layer anew."""

    _store: Callable[[Packed], None]
    _is_hf_initialized = True  # or a transformers model that is built around this one would draw the weight anew

    def __new__(cls, weight: QuantizedWeight, store: Callable[[Packed], None]) -> "LayerWeight":
        return Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype, device=weight.device)

    def __init__(self, weight: QuantizedWeight, store: Callable[[Packed], None]) -> None:
        QuantizedWeight.__init__(self, weight._packed, weight.dtype)
        self._store = store

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # as it is after `weight.data += delta`
            self._write(values)

    def detach(self) -> Tensor:
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError("a quantized weight is frozen: train an adapter beside it, or dequantize the layer")
        return self

    requires_grad = property(lambda self: False, requires_grad_)  # type: ignore[arg-type]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """On another device it is still quantized. In a dtype it is an ordinary tensor."""
        arguments = [*args, *kwargs.values()]
        if len(arguments) == 1 and isinstance(arguments[0], torch.device | str | int):
            moved = QuantizedWeight(self._packed, self.dtype).to(arguments[0])
            return self if moved.device == self.device else moved
        return self.dequantize().to(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return QuantizedWeight, (None, None), QuantizedWeight.__getstate__(self)

    def __deepcopy__(self, memo: Any) -> QuantizedWeight:
        return QuantizedWeight(self._packed.to(self.device, copy=True), self.dtype)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:
            return linear_with(*args, **(kwargs or {}))
        if func.__name__ in _METADATA and getattr(getattr(func, "__self__", None), "__name__", None) not in _VIEWS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return cls._on_copies(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return cls._on_copies(func, args, kwargs or {})

    @classmethod
    def _on_copies(cls, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls `func` on dequantized copies, and stores each copy that it wrote to."""
        copies = []

        def copy_of(weight: LayerWeight) -> Tensor:
            with torch.inference_mode(False):  # or the copy would not count its versions
                values = weight.dequantize()
            copies.append((weight, values, values._version))
            return values

        args, kwargs = tree_map_only(cls, copy_of, (args, kwargs))
        result = func(*args, **kwargs)
        for weight, values, version in copies:
            if values._version != version:
                weight._write(values)
                if result is values:
                    result = weight
        return result

    def _write(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError(f"the new weight has shape {list(values.shape)}; it must be {list(self.shape)}")
        with torch.inference_mode(False):  # the layer may be trained through later
            values = values.detach().to(self.device)
            self._packed = self._rescaled(values) or self._requantized(values)
            self._store(self._packed)

    def _rescaled(self, values: Tensor) -> Packed | None:
        """The same codes, if one factor on the scales gives exactly these values. RWKV halves its weights so."""
        if values.is_meta or not values.numel() or is_distributed(self._packed.words):
            return None
        factor = values.abs().max().float() / self.dequantize().abs().max()
        form = self._packed.weight_format
        scales = scale_values(form, self._packed.scales) * factor
        packed = self._packed._replace(scales=exponents_above(scales) if form.exponent_scales else scales)
        return packed if torch.equal(QuantizedWeight(packed, values.dtype).dequantize(), values) else None

    def _requantized(self, values: Tensor) -> Packed:
        form = self._packed.weight_format
        if self.format or self.bits != REWRITTEN_BITS:
            warnings.warn(
                f"a {form} weight was written to, as by merging an adapter. It now takes {REWRITTEN_BITS} bits, as "
                "integers, because rounding it as before would undo most of a small change",
                stacklevel=1,  # so that a model's layers give one warning between them
            )
        options = Options(REWRITTEN_BITS, self.group_size, symmetric=self._packed.zeros is None, format=None)
        dtype = self.dtype if form.exponent_scales else self._packed.scales.dtype
        return pack(round_to_nearest(values.to(dtype), options))
