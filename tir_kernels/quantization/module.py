"""nn.Linear with a quantized weight."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tir_kernels.quantization.checks import FLOATS, check_scheme, check_tensor
from tir_kernels.quantization.layout import TENSORS, Packed, blank, is_distributed, pack, unpack
from tir_kernels.quantization.state import KEYS, check_version, is_marker, read_state, write_state
from tir_kernels.quantization.tensor import LayerWeight
from tir_kernels.quantization.weight import QuantizedWeight, layer_product, quantize

Model = TypeVar("Model", bound=nn.Module)

_HOLDERS = WeakIdKeyDictionary()  # for a tensor of words, the layers that were given it: more than one if they are tied


class QuantLinear(nn.Linear):
    """A linear layer with a frozen quantized weight and an ordinary bias.

    The constructor gives a layer of zeros, to load a state into. See also `from_linear` and `from_weight`.
    It is an nn.Linear so that PEFT and PyTorch's tensor parallelism take it for one.
    """

    bias: nn.Parameter | None  # type: ignore[assignment]
    _words: Tensor
    _was_conv1d = False  # so that it can become one again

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
        nn.Module.__init__(self)  # nn.Linear's would make a float weight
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

    @classmethod
    def _convert(cls, linear: Any, weight: QuantizedWeight) -> None:
        """Makes a linear layer one of ours where it stands, for when its parent is unknown or it has hooks to keep."""
        linear._was_conv1d = not isinstance(linear, nn.Linear)
        del linear.weight
        linear.__class__ = cls
        linear._hold(weight)

    def _hold(self, weight: QuantizedWeight) -> None:
        packed = weight._packed
        self.out_features, self.in_features = packed.out_features, packed.in_features
        self.bits, self.group_size, self._dtype = packed.bits, packed.group_size, weight.dtype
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
        return *tensors, self.out_features, self.in_features, self.bits, self.group_size

    def _quantized(self) -> QuantizedWeight:
        packed = Packed(*self._fields())
        offloaded = packed.words.is_meta and not packed.scales.is_meta  # accelerate takes away only the codes
        return QuantizedWeight(packed.to("meta") if offloaded else packed, self._dtype)

    @property
    def weight(self) -> QuantizedWeight:  # type: ignore[override]
        """The weight, sharing the layer's memory. It is a tensor too, except under torch.compile."""
        if torch.compiler.is_compiling():
            return self._quantized()
        return LayerWeight(self._quantized(), self._overwrite)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedWeight):
            if value._packed.words is not self._words and value.device.type != "meta":  # PEFT assigns a layer its own
                self._hold(value)
        elif isinstance(value, nn.Parameter) and not self._was_conv1d:  # as in tying a head to its embedding again
            self._become_linear(value)
        else:
            raise TypeError(f"weight is a {type(value).__name__}; this layer takes only a QuantizedWeight")

    def _become_linear(self, weight: nn.Parameter) -> None:
        for name in TENSORS:
            delattr(self, f"_{name}")
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self.out_features, self.in_features = weight.shape
        self.register_parameter("weight", weight)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and is_distributed(param):  # how PyTorch's RowwiseParallel shards a linear layer
            self._shard(param)
        else:
            super().register_parameter(name, param)

    def _shard(self, like: Any) -> None:
        """Keeps only this rank's part of the weight, where `like` is a DTensor laid out as the [N, K] matrix."""
        from tir_kernels.quantization.sharding import shard

        self._hold(QuantizedWeight(shard(Packed(*self._fields()), like.device_mesh, like.placements), self._dtype))

    def forward(self, input: Tensor) -> Tensor:
        fields = self._fields()
        if is_distributed(fields[0]):
            from tir_kernels.quantization.sharding import shard_for

            if (sharded := shard_for(input, Packed(*fields))) is not None:
                self._hold(QuantizedWeight(sharded, self._dtype))
                fields = sharded
        return layer_product(input, self.bias, self._dtype, *fields)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"bits={self.bits}, group_size={self.group_size}"
        )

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
        self._overwrite(pack(plain))

    def _overwrite(self, new: Packed) -> None:
        """Gives this layer, and those tied to it, another weight of the same shape."""
        old = Packed(*self._fields())
        if is_distributed(old.words):
            from tir_kernels.quantization.sharding import distribute_like

            new = distribute_like(new, old)
        new = new.to(old.words.device)
        if kind_of(new) == kind_of(old):  # in place, since a captured CUDA graph keeps the old addresses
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


def kind_of(packed: Packed) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in packed.tensors().items()}


def shardable(model: Model) -> Model:
    """Lets FSDP2 shard the codes of the model's quantized layers. Call it before `fully_shard`.

    FSDP2 shards only parameters, so the codes become frozen int32 parameters, in place of buffers.
    """
    for layer in model.modules():
        if isinstance(layer, QuantLinear) and "_words" in layer._buffers:
            layer._words = nn.Parameter(layer._words, requires_grad=False)
    return model
