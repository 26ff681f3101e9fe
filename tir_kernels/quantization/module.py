"""nn.Linear with a quantized weight."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tir_kernels.ops.replay import replayed
from tir_kernels.quantization.checks import FLOATS, check_scheme, check_tensor
from tir_kernels.quantization.layout import TENSORS, Packed, blank, pack, unpack
from tir_kernels.quantization.state import KEYS, check_version, read_state, write_state
from tir_kernels.quantization.weight import QuantizedWeight, checked_linear, quantize


class QuantLinear(nn.Module):
    """A linear layer with a frozen quantized weight and an ordinary bias.

    The constructor gives a layer of zeros, to load a state into. See also `from_linear` and `from_weight`.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 4,
        group_size: int | None = 128,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_scheme(bits, group_size)
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 0:
                raise ValueError(f"{name} is {size!r}; it must be an integer, 0 or more")
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}; it must be {' or '.join(map(str, FLOATS))}")
        self._hold(QuantizedWeight(blank(out_features, in_features, bits, group_size, device, dtype), dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        )

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, bits: int = 4, group_size: int | None = 128, symmetric: bool = True
    ) -> Self:
        """A quantized copy of `linear`. The options are those of `quantize`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; it must be an nn.Linear")
        weight = quantize(linear.weight, bits=bits, group_size=group_size, symmetric=symmetric)
        return cls.from_weight(weight, linear.bias).train(linear.training)

    @classmethod
    def from_weight(cls, weight: QuantizedWeight, bias: Tensor | None = None) -> Self:
        """A layer with copies of `weight` and `bias`."""
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(f"weight is a {type(weight).__name__}; it must be a QuantizedWeight")
        if bias is not None:
            check_tensor("bias", bias, FLOATS, weight.shape[:1], weight.device)
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad or not isinstance(bias, nn.Parameter))
        return cls._sharing(QuantizedWeight(weight._packed.to(weight.device, copy=True), weight.dtype), bias)

    @classmethod
    def _sharing(cls, weight: QuantizedWeight, bias: nn.Parameter | None) -> Self:
        layer = cls(0, 0, bias=False, dtype=torch.float32)
        layer._hold(weight)
        layer.bias = bias
        return layer

    def _hold(self, weight: QuantizedWeight) -> None:
        packed = weight._packed
        self.out_features, self.in_features = packed.out_features, packed.in_features
        self.bits, self.group_size, self._dtype = packed.bits, packed.group_size, weight.dtype
        for name in TENSORS:  # buffers, so that they move with the model; the state dict has their plain form instead
            self.register_buffer(f"_{name}", getattr(packed, name), persistent=False)

    @property
    def weight(self) -> QuantizedWeight:
        """The weight, sharing the layer's memory."""
        return QuantizedWeight(Packed(*self._fields()), self._dtype)

    def _fields(self) -> tuple[Any, ...]:
        held = self._buffers  # Module.__getattr__ is slow, and this is read on every call
        tensors = held["_words"], held["_scales"], held["_zeros"], held["_permutation"]
        return *tensors, self.out_features, self.in_features, self.bits, self.group_size

    def forward(self, input: Tensor) -> Tensor:
        return replayed(checked_linear, input, self.bias, None, *self._fields())

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"bits={self.bits}, group_size={self.group_size}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast reaches the bias and the dtype that the weight reports. Codes and scales only change device."""
        weight = self.weight

        def spare_weight(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            recast = result.dtype != tensor.dtype and any(tensor is held for held in weight._packed)
            return tensor.to(result.device) if recast else result

        super()._apply(spare_weight, recurse)
        self._dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in write_state(unpack(self.weight._packed)).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        state = {key: state_dict[prefix + key] for key in KEYS if prefix + key in state_dict}
        ours = {prefix + key for key in state}
        unexpected_keys[:] = [key for key in unexpected_keys if key not in ours]
        missing_keys.extend(prefix + key for key in KEYS if key not in state)
        try:
            if len(state) == len(KEYS):
                self._load(state, assign=local_metadata.get("assign_to_params_buffers", False))
            elif "format_version" in state:  # another version may well have other keys
                check_version(state)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")

    def _load(self, state: Mapping[str, Tensor], assign: bool) -> None:
        plain, old = read_state(state), self.weight
        for name, saved, own in (
            ("shape", list(plain.codes.shape), list(old.shape)),
            ("bits", plain.bits, old.bits),
            ("group_size", plain.group_size, old.group_size),
        ):
            if saved != own:
                raise ValueError(f"{name} is {saved} in the state and {own} in the layer; they must be the same")
        if assign:
            return self._hold(QuantizedWeight._from_plain(plain))
        if old.device.type == "meta" and not plain.codes.is_meta:
            warnings.warn("loading into a QuantLinear on the meta device does nothing: pass assign=True", stacklevel=2)

        new = pack(plain).to(old.device)
        for name in TENSORS:
            held, loaded = getattr(old._packed, name), getattr(new, name)
            in_place = held is not None and loaded is not None and held.dtype == loaded.dtype
            # A captured CUDA graph keeps the old addresses.
            self._buffers[f"_{name}"] = held.copy_(loaded) if in_place else loaded

    def __getstate__(self) -> dict[str, Any]:
        # The weight pickles its plain form, which outlives the layout of the buffers.
        others = {name: buffer for name, buffer in self._buffers.items() if name.removeprefix("_") not in TENSORS}
        return {**super().__getstate__(), "_buffers": others, "weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.__dict__.pop("weight"))
