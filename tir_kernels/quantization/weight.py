"""The public face of a quantized weight, and the product with one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tir_kernels.ops.checks import HALVES
from tir_kernels.ops.fp8_linear import check_fp8_activations, fp8_linear
from tir_kernels.ops.quantized import packed_linear, quantized_matmul
from tir_kernels.ops.replay import replayed
from tir_kernels.ops.tensors import autocast_dtype
from tir_kernels.quantization import checkpoints, float_checkpoints
from tir_kernels.quantization.checks import Bits, GroupSize, read_options
from tir_kernels.quantization.layout import Packed, is_distributed, pack, unpack
from tir_kernels.quantization.plain import Plain, dequantize, read_codes, stacked
from tir_kernels.quantization.rounding import round_to_nearest
from tir_kernels.quantization.state import read_state, write_state


class QuantizedWeight:
    """An [N, K] weight of 4- or 8-bit codes, each standing for a value times a scale; or a stack [E, N, K] of them.

    Get one from `quantize` or a `from_*` method: the constructor is private.
    """

    def __init__(self, _packed: Packed, _dtype: torch.dtype) -> None:
        self._packed = _packed
        self._dtype = _dtype

    @classmethod
    def _from_plain(cls, plain: Plain, dtype: torch.dtype = torch.bfloat16) -> "QuantizedWeight":
        """It has the dtype of its scales, or `dtype` if those are bare exponents. bfloat16 has the range for them."""
        return cls(pack(plain), dtype if plain.weight_format.exponent_scales else plain.scales.dtype)

    @classmethod
    def _read(cls, read: Callable[..., Plain], **tensors: Any) -> "QuantizedWeight":
        """read(*tensors). If the first has three dimensions, all have a leading one for the experts."""
        (first_name, first), *_ = tensors.items()
        if not (isinstance(first, Tensor) and first.ndim == 3):
            return cls._from_plain(read(*tensors.values()))
        for name, x in tensors.items():
            if x is not None and not (isinstance(x, Tensor) and x.shape[:1] == first.shape[:1] and x.ndim > 1):
                raise ValueError(f"{first_name} is a stack of {len(first)} experts, so {name} must be one too")
        members = [read(*(None if x is None else x[e] for x in tensors.values())) for e in range(len(first))]
        return cls._from_plain(stacked(members))

    def _operands(self) -> tuple[Any, ...]:
        """What the grouped operators take in its place."""
        return self._packed

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        bits: int,
        group_size: int | None,
        format: str | None = None,
    ) -> "QuantizedWeight":
        """From uint8 `codes[N, K]`, `scales[N, G]` and uint8 `zeros[N, G]`. No zeros means 2 ** (bits - 1)."""
        return cls._from_plain(read_codes(codes, scales, zeros, bits, group_size, format))

    @classmethod
    def from_fp8(cls, weight: Tensor, scale: Tensor, *, block: Sequence[int] | None = None) -> "QuantizedWeight":
        """From float8_e4m3fn `weight[N, K]`, times one scale, one a row, or one for each `block` such as (128, 128)."""
        return cls._from_plain(float_checkpoints.read_fp8(weight, scale, block))

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> "QuantizedWeight":
        """From uint8 `blocks[N, K / 32, 16]`, low nibble first, and uint8 exponents `[N, K / 32]`, 127 meaning 1."""
        return cls._from_plain(float_checkpoints.read_mxfp4(blocks, scales))

    @classmethod
    def from_nf4(
        cls, packed: Tensor, absmax: Tensor, shape: Tensor | Sequence[int], *, block_size: int = 64
    ) -> "QuantizedWeight":
        """From bitsandbytes' bytes, and the float scale of each `block_size` values of the flattened weight."""
        return cls._from_plain(float_checkpoints.read_nf4(packed, absmax, shape, block_size))

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None,
        version: int = 1,
    ) -> "QuantizedWeight":
        """From a GPTQ layer, with or without act-order. `version` is 2 where `checkpoint_format` is "gptq_v2"."""
        read = partial(checkpoints.read_gptq, bits=bits, group_size=group_size, version=version)
        return cls._read(read, qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None) -> "QuantizedWeight":
        """From a 4-bit AWQ layer whose `version` is "gemm"."""
        return cls._read(
            partial(checkpoints.read_awq, group_size=group_size), qweight=qweight, qzeros=qzeros, scales=scales
        )

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_shape: Tensor | Sequence[int],
        weight_zero_point: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None,
        weight_g_idx: Tensor | None = None,
    ) -> "QuantizedWeight":
        """From a compressed-tensors layer in the "pack-quantized" format."""
        shape = weight_shape
        if (
            isinstance(weight_packed, Tensor) and weight_packed.ndim == 3
        ):  # it may be (E, N, K), or each expert's (N, K)
            shape = checkpoints.member_shape(weight_shape)

        def read(packed: Tensor, scale: Tensor, zero_point: Tensor | None, g_idx: Tensor | None) -> Plain:
            return checkpoints.read_compressed_tensors(packed, scale, shape, zero_point, g_idx, bits, group_size)

        tensors = {"weight_packed": weight_packed, "weight_scale": weight_scale}
        return cls._read(read, **tensors, weight_zero_point=weight_zero_point, weight_g_idx=weight_g_idx)

    @classmethod
    def from_mixed_dtypes(cls, weight: Tensor, scale: Tensor) -> "QuantizedWeight":
        """From the reordered weight and the scale that `torch._mixed_dtypes_linear` takes."""
        return cls._read(checkpoints.read_mixed_dtypes, weight=weight, scale=scale)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._packed.words.shape[:-2], self._packed.out_features, self._packed.in_features))

    @property
    def bits(self) -> int:
        return self._packed.bits

    @property
    def format(self) -> str | None:
        """As `quantize` takes it: None for integers."""
        return self._packed.format

    @property
    def group_size(self) -> int | None:
        return self._packed.group_size

    @property
    def device(self) -> torch.device:
        return self._packed.words.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weight that this stands for: that of its scales, or of the layer that holds it."""
        return self._dtype

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values that it stands for, in `dtype` or else the weight's own."""
        dtype = self._dtype if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}; it must be a floating-point dtype")
        return dequantize(unpack(self._packed), dtype)

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """This weight on `device`."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; it must be a device, as a quantized weight cannot be cast")
        return type(self)(self._packed.to(device), self._dtype)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """For modules that read a child's `.weight`: F.linear runs on the codes, and the rest on a dequantized copy.

        The fused paths of PyTorch's transformer layers stand aside for any argument that has this method.
        """
        if func is F.linear:
            return linear_with(*args, **(kwargs or {}))
        # torch.compile hands us `weight @ x` with its operands exchanged, just as it does `x @ weight`.
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()
        if writes_in_place(func.__name__) and not (args and isinstance(args[0], Tensor)):
            return NotImplemented
        args, kwargs = tree_map_only(QuantizedWeight, lambda weight: weight.dequantize(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """What a tensor has, such as `T` or `reshape`, is read from a dequantized copy."""
        if name.startswith("_") or writes_in_place(name) or not hasattr(Tensor, name):
            raise AttributeError(f"a QuantizedWeight has no attribute {name!r}")
        return getattr(self.dequantize(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dequantize()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dequantize() @ other

    def __getstate__(self) -> dict[str, Any]:
        # A pickle may outlive the kernels' layout.
        return {"state": write_state(unpack(self._packed)), "dtype": self._dtype}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._packed, self._dtype = pack(read_state(pickled["state"])), pickled["dtype"]

    def _describe(self) -> str:
        codes = f"format={self.format!r}" if self.format else f"bits={self.bits}"
        return f"{codes}, group_size={self.group_size}"

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(shape={list(self.shape)}, {self._describe()}, dtype={self.dtype}, device='{self.device}')"
        )


def quantize(
    weight: Tensor, *, bits: Bits = ..., group_size: GroupSize = ..., symmetric: bool = True, format: str | None = None
) -> QuantizedWeight:
    """Round `weight[N, K]` or `[E, N, K]` to the nearest codes, with a scale for each `group_size` inputs of an output.

    A `group_size` of None gives one scale an output. `symmetric=False` gives each scale a zero point.
    The codes are integers, by default of 4 bits in groups of 128, unless `format` is "fp8", "mxfp4" or "nf4". Those
    have their own `bits`, and by default groups of 128, 32 and 64.
    """
    plain = round_to_nearest(weight, read_options(bits, group_size, symmetric, format))
    return QuantizedWeight._from_plain(plain, weight.dtype)


def quantized_linear(
    input: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    fp8_activations: bool = False,
) -> Tensor:
    """activation(input @ weight.dequantize().T + bias), differentiable in `input` and `bias`.

    With `fp8_activations` and an FP8 weight, an input of many rows is rounded to FP8 too, for Hopper's tensor cores.
    """
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"weight is a {type(weight).__name__}; it must be a QuantizedWeight, as `quantize` returns")
    return replayed(checked_linear, input, bias, activation, fp8_activations, *weight._packed)


def writes_in_place(name: str) -> bool:
    """By PyTorch's convention for the names of functions, as in `add_`."""
    return name.endswith("_") and not name.endswith("__")


def linear_with(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """F.linear with a quantized weight."""
    if not isinstance(weight, QuantizedWeight):  # then it is the input that is quantized
        return F.linear(input.dequantize(), weight, bias)
    return layer_product(input, bias, weight.dtype, *weight._packed)


def layer_product(
    input: Tensor, bias: Tensor | None, dtype: torch.dtype, *packed: Any, fp8_activations: bool = False
) -> Tensor:
    """What a layer of this dtype computes. `packed` is the fields of a `Packed`.

    The kernels multiply in 16 bits, yet a layer has to take float32: PEFT's `prepare_model_for_kbit_training` casts
    the rest of a model to it. Such an input is rounded to 16 bits, and the result is float32 again.
    """
    if is_distributed(packed[0]):
        from tir_kernels.quantization.sharding import sharded_product

        return sharded_product(input, bias, dtype, Packed(*packed), fp8_activations)
    if not isinstance(input, Tensor) or input.dtype is not torch.float32 or autocast_dtype(input):
        return replayed(checked_linear, input, bias, None, fp8_activations, *packed)
    half = product_dtype(dtype, Packed(*packed).scales.dtype)
    bias = None if bias is None else bias.to(half)
    return replayed(checked_linear, input.to(half), bias, None, fp8_activations, *packed).float()


def product_dtype(layer: torch.dtype, scales: torch.dtype) -> torch.dtype:
    """The 16 bits that a layer rounds a float32 input to. If it never had any: bfloat16, which cannot overflow."""
    if layer in HALVES:
        return layer
    return scales if scales in HALVES else torch.bfloat16


def checked_linear(
    input: Tensor, bias: Tensor | None, activation: str | None, fp8_activations: bool, *packed: Any
) -> Tensor:
    """`packed` is the fields of a `Packed`."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input is a {type(input).__name__}; it must be a tensor")
    words, scales, zeros, permutation, out_features, in_features, bits, group_size, format = packed
    if words.ndim != 2:
        raise ValueError(
            "weight is a stack of experts; it must be one matrix. A stack is for `grouped_matmul` and `moe`"
        )
    if input.ndim == 0 or input.shape[-1] != in_features:
        raise ValueError(f"input has shape {list(input.shape)}; it must be [..., {in_features}], the weight's K")
    if input.device != words.device:
        raise ValueError(f"input is on device {input.device} and weight on {words.device}; they must be on the same")
    check_fp8_activations(fp8_activations, format, group_size)
    operator = fp8_linear if fp8_activations else quantized_matmul
    if permutation is not None:
        input = input.index_select(-1, permutation)
    return packed_linear(
        input, words, scales, zeros, bias, out_features, bits, group_size, activation, format, operator
    )
