"""nn.Linear with a quantized weight."""

from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from tir_kernels.ops.fp8_linear import check_fp8_activations
from tir_kernels.quantization.checks import FLOATS, Bits, GroupSize, check_tensor, read_options
from tir_kernels.quantization.holder import Holder
from tir_kernels.quantization.layout import TENSORS, Packed, blank, is_distributed
from tir_kernels.quantization.tensor import LayerWeight
from tir_kernels.quantization.weight import QuantizedWeight, layer_product, quantize
from tir_kernels.specs.formats import FP8

Model = TypeVar("Model", bound=nn.Module)


class QuantLinear(Holder, nn.Linear):
    """A linear layer with a frozen quantized weight and an ordinary bias.

    The constructor gives a layer of zeros, to load a state into. See also `from_linear` and `from_weight`.
    It is an nn.Linear so that PEFT and PyTorch's tensor parallelism take it for one.
    """

    bias: nn.Parameter | None  # type: ignore[assignment]
    fp8_activations = False  # as for `quantized_linear`. It may be set at any time, and is no part of the saved state.
    _was_conv1d = False  # so that it can become one again

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: Bits = ...,
        group_size: GroupSize = ...,
        format: str | None = None,
        fp8_activations: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a float weight
        options = read_options(bits, group_size, format=format)
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 0:
                raise ValueError(f"{name} is {size!r}; it must be an integer, 0 or more")
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}; it must be {' or '.join(map(str, FLOATS))}")
        zeros = blank(out_features, in_features, options.weight_format, options.group_size, device, dtype)
        self._hold(QuantizedWeight(zeros, dtype))
        self._choose_activations(fp8_activations)
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        )

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        bits: Bits = ...,
        group_size: GroupSize = ...,
        symmetric: bool = True,
        format: str | None = None,
        fp8_activations: bool = False,
    ) -> Self:
        """A quantized copy of `linear`. The options are those of `quantize` and `quantized_linear`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; it must be an nn.Linear")
        weight = quantize(linear.weight, bits=bits, group_size=group_size, symmetric=symmetric, format=format)
        return cls.from_weight(weight, linear.bias, fp8_activations=fp8_activations).train(linear.training)

    @classmethod
    def from_weight(cls, weight: QuantizedWeight, bias: Tensor | None = None, *, fp8_activations: bool = False) -> Self:
        """A layer with copies of `weight` and `bias`."""
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(f"weight is a {type(weight).__name__}; it must be a QuantizedWeight")
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be one matrix, not a stack of experts")
        if bias is not None:
            check_tensor("bias", bias, FLOATS, weight.shape[:1], weight.device)
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad or not isinstance(bias, nn.Parameter))
        layer = cls._sharing(QuantizedWeight(weight._packed.to(weight.device, copy=True), weight.dtype), bias)
        layer._choose_activations(fp8_activations)
        return layer

    def _choose_activations(self, in_fp8: bool) -> None:
        check_fp8_activations(in_fp8, self.format, self.group_size)
        self.fp8_activations = in_fp8

    def _hold(self, weight: QuantizedWeight) -> None:
        super()._hold(weight)
        if self.format != FP8.name:  # as it is once an adapter has been merged into an FP8 weight
            self.fp8_activations = False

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
        return layer_product(input, self.bias, self._dtype, *fields, fp8_activations=self.fp8_activations)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"{self._quantized()._describe()}{', fp8_activations=True' * self.fp8_activations}"
        )


def shardable(model: Model) -> Model:
    """Lets FSDP2 shard the codes of the model's quantized layers. Call it before `fully_shard`.

    FSDP2 shards only parameters, so the codes become frozen int32 parameters, in place of buffers.
    """
    for layer in model.modules():
        if isinstance(layer, QuantLinear) and "_words" in layer._buffers:
            layer._words = nn.Parameter(layer._words, requires_grad=False)
    return model
