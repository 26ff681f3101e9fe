"""A module that holds a quantized weight: it moves with its model, and saves and loads in the stored form."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tir_kernels.quantization.layout import TENSORS, Packed, is_distributed, pack, unpack
from tir_kernels.quantization.state import KEYS, check_version, is_marker, read_state, write_state
from tir_kernels.quantization.weight import QuantizedWeight

_HOLDERS = WeakIdKeyDictionary()  # for a tensor of words, the layers that were given it: more than one if they are tied


class Holder(nn.Module):
    """What a quantized linear layer and a stack of experts have in common."""

    _words: Tensor

    def _hold(self, weight: QuantizedWeight) -> None:
        packed = weight._packed
        self.out_features, self.in_features = packed.out_features, packed.in_features
        self.bits, self.group_size, self._dtype = packed.bits, packed.group_size, weight.dtype
        self.format = packed.format
        _HOLDERS.setdefault(packed.words, WeakSet()).add(self)
        # Buffers, so that they move with the model and no optimizer sees them. The state dict has their plain form.
        for name in TENSORS:
            if f"_{name}" in self._parameters:  # see `shardable`
                self._parameters[f"_{name}"] = nn.Parameter(getattr(packed, name), requires_grad=False)
            else:
                self.register_buffer(f"_{name}", getattr(packed, name), persistent=False)

    def _fields(self) -> tuple[Any, ...]:
        held = self._buffers  # Module.__getattr__ is slow, and this is read on every call
        words = held["_words"] if "_words" in held else self._parameters["_words"]
        tensors = words, held["_scales"], held["_zeros"], held["_permutation"]
        return *tensors, self.out_features, self.in_features, self.bits, self.group_size, self.format

    def _quantized(self) -> QuantizedWeight:
        packed = Packed(*self._fields())
        offloaded = packed.words.is_meta and not packed.scales.is_meta  # accelerate takes away only the codes
        return QuantizedWeight(packed.to("meta") if offloaded else packed, self._dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast reaches the bias and the dtype that the weight reports. Codes and scales only change device."""
        fields = self._fields()

        def spare_weight(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            recast = result.dtype != tensor.dtype and any(tensor is held for held in fields)
            return tensor.to(result.device) if recast else result

        super()._apply(spare_weight, recurse)
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=fields[0].device)).dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state = write_state(unpack(self._quantized()._packed))
        destination.update({prefix + key: tensor for key, tensor in state.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}_words", None)  # which is there if it is a parameter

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
        if is_marker(state_dict.get(f"{prefix}weight")):
            ours.add(f"{prefix}weight")
        unexpected_keys[:] = [key for key in unexpected_keys if key not in ours]
        missing_keys[:] = [key for key in missing_keys if key != f"{prefix}_words"]
        missing_keys.extend(prefix + key for key in KEYS if key not in state)
        try:
            if len(state) == len(KEYS):
                self._load(state, assign=local_metadata.get("assign_to_params_buffers", False))
            elif "format_version" in state:  # another version may well have other keys
                check_version(state)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")

    def _load(self, state: Mapping[str, Tensor], assign: bool) -> None:
        plain, old = read_state(state), self._quantized()
        for name, saved, own in (
            ("shape", list(plain.shape), list(old.shape)),
            ("format", plain.format or "integers", old.format or "integers"),
            ("bits", plain.bits, old.bits),
            ("group_size", plain.group_size, old.group_size),
        ):
            if saved != own:
                raise ValueError(f"{name} is {saved} in the state and {own} in the layer; they must be the same")
        if assign:
            return self._hold(QuantizedWeight._from_plain(plain, self._dtype))
        if old.device.type == "meta" and not plain.codes.is_meta:
            warnings.warn("loading into a QuantLinear on the meta device does nothing: pass assign=True", stacklevel=2)
        self._overwrite(pack(plain))

    def _overwrite(self, new: Packed) -> None:
        """Gives this layer, and those tied to it, another weight of the same shape."""
        old = Packed(*self._fields())
        if is_distributed(old.words):
            from tir_kernels.quantization.sharding import distribute_like

            new = distribute_like(new, old)
        new = new.to(old.words.device)
        # In place if it can be, since a captured CUDA graph keeps the old addresses.
        if kind_of(new) == kind_of(old):
            for name, tensor in old.tensors().items():
                tensor.copy_(getattr(new, name))
            return
        # No old tensor is written: whoever else holds them would be left with parts of two weights.
        for layer in [self, *_HOLDERS.get(old.words, ())]:
            if getattr(layer, "_words", None) is old.words:  # a layer that was moved since is no longer tied
                layer._hold(QuantizedWeight(new, layer._dtype))

    def __getstate__(self) -> dict[str, Any]:
        # The weight pickles its plain form, which outlives the layout of the buffers.
        state = super().__getstate__()
        for kind in ("_buffers", "_parameters"):
            state[kind] = {name: tensor for name, tensor in state[kind].items() if name[1:] not in TENSORS}
        return state | {"weight": self._quantized()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.__dict__.pop("weight"))


def kind_of(packed: Packed) -> Packed:
    """All but its tensors' values. Their shapes alone do not tell the bits: up to 32 inputs take one tile at 4 or 8."""
    return packed.map(lambda tensor: (tensor.shape, tensor.dtype))
