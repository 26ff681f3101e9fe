"""The schemes of checkpoints in FP8, MXFP4 and NF4."""

import json
import warnings
from typing import Any

import torch
from torch import Tensor

from tir_kernels.integrations.transformers.settings import Scheme, Settings, choice, refuse_others
from tir_kernels.quantization import QuantizedWeight
from tir_kernels.quantization.checks import FLOATS, check_tensor
from tir_kernels.quantization.plain import ceil_div
from tir_kernels.specs.formats import NF4

FP8_KEYS = "quant_method", "activation_scheme", "weight_block_size", "fmt", "scale_fmt", "expert_dtype"
COMPRESSED_WEIGHT_KEYS = "type", "num_bits", "strategy", "group_size", "block_structure", "symmetric"
BITSANDBYTES_KEYS = "quant_method", "load_in_4bit", "_load_in_4bit", "bnb_4bit_quant_type"
NF4_STATE = "weight.quant_state.bitsandbytes__nf4"  # the bytes of a JSON object
NF4_STATE_KEYS = "quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"


def say_that_activations_stay() -> None:
    warnings.warn(
        "this checkpoint asks for FP8 activations. Its weights are loaded as they are, but activations stay in 16 "
        "bits, so results differ slightly from those of its own kernels. To round them, set fp8_activations = True on "
        "each QuantLinear",
        stacklevel=2,
    )


def fp8(settings: Settings) -> Scheme:
    """DeepSeek's and Qwen's. Whatever its name says, `weight_scale_inv` multiplies the weight."""
    refuse_others(settings, FP8_KEYS)
    choice(settings, "activation_scheme", ("dynamic", "static"), "dynamic")
    choice(settings, "fmt", ("e4m3",), "e4m3")
    choice(settings, "scale_fmt", ("float", "ue8m0"), "float")
    choice(settings, "expert_dtype", ("fp8",), "fp8")
    block = settings.get("weight_block_size")

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        return QuantizedWeight.from_fp8(tensors["weight"], tensors["weight_scale_inv"], block=block)

    say_that_activations_stay()
    return Scheme(("weight_scale_inv", "weight"), ("activation_scale", "input_scale"), read)


def float_quantized(settings: Settings, groups: list[Settings]) -> Scheme:
    """compressed-tensors' FP8. It calls the same tensors "naive-quantized" where the activations are not quantized."""
    blocks: set[tuple[Any, ...] | None] = set()  # None: one scale for the weight, or one a row
    for group in groups:
        weights = group["weights"]
        refuse_others(group, ("format", "weights", "input_activations"))
        choice(weights, "num_bits", (8,), 8)
        choice(group, "format", ("float-quantized", "naive-quantized"), settings.get("format"))
        choice(weights, "symmetric", (True,), True)
        strategy = choice(weights, "strategy", ("tensor", "channel", "group", "block"))
        refuse_others(weights, COMPRESSED_WEIGHT_KEYS)
        block = (1, weights.get("group_size")) if strategy == "group" else weights.get("block_structure")
        blocks.add(tuple(block or ()) if strategy in ("group", "block") else None)
    if len(blocks - {None}) > 1:
        raise ValueError("config_groups has blocks or groups of several sizes, which is not supported")
    block = next(iter(blocks - {None}), None)

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        weight, scale = tensors["weight"], tensors["weight_scale"]
        if "weight_zero_point" in tensors and tensors["weight_zero_point"].float().any():
            raise ValueError("weight_zero_point is not 0, though the config says that the weights are symmetric")
        by_row_or_whole = None in blocks and (scale.numel() == 1 or scale.shape == (*weight.shape[:-1], 1))
        return QuantizedWeight.from_fp8(weight, scale, block=None if by_row_or_whole else block)

    if activations := [group["input_activations"] for group in groups if group.get("input_activations")]:
        if not all(isinstance(x, dict) and (x.get("type"), x.get("num_bits", 8)) == ("float", 8) for x in activations):
            raise ValueError(f"input_activations is {activations[0]!r}, which is not supported; it must be FP8 or null")
        say_that_activations_stay()
    return Scheme(("weight_scale", "weight"), ("weight_zero_point", "input_scale", "input_zero_point"), read)


def mxfp4(settings: Settings) -> Scheme:
    """gpt-oss's, which has whole stacks of experts, such as `gate_up_proj_blocks`."""
    refuse_others(settings, ("quant_method",))
    return Scheme(("blocks", "scales"), (), lambda name, tensors: QuantizedWeight.from_mxfp4(**tensors), separator="_")


def bitsandbytes(settings: Settings) -> Scheme:
    refuse_others(settings, BITSANDBYTES_KEYS)
    choice(settings, "load_in_4bit", (True,), settings.get("_load_in_4bit"))
    choice(settings, "bnb_4bit_quant_type", ("nf4",), "fp4")

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        state, table = nf4_state(tensors[NF4_STATE]), tensors["weight.quant_map"]
        if not torch.equal(table, torch.tensor(NF4.values).to(table)):
            raise ValueError("weight.quant_map does not hold NF4's values, which is not supported")
        packed = tensors["weight"].flatten().view(torch.uint8)  # `bnb_4bit_quant_storage` may disguise the bytes
        absmax = unnested(tensors, state) if "nested_offset" in state else tensors["weight.absmax"]
        return QuantizedWeight.from_nf4(packed, absmax, state.get("shape", ()), block_size=state.get("blocksize", 0))

    required = NF4_STATE, "weight", "weight.absmax", "weight.quant_map"
    return Scheme(required, ("weight.nested_absmax", "weight.nested_quant_map"), read)


def nf4_state(text: Tensor) -> Settings:
    try:
        state = json.loads(bytes(text.tolist()))
        refuse_others(state, NF4_STATE_KEYS)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{NF4_STATE} cannot be read: {error}") from None
    return state


def unnested(tensors: dict[str, Any], state: Settings) -> Tensor:
    """Double quantization keeps the scales, less their mean, as 8-bit indices into a table, in blocks of their own."""
    indices, size = tensors["weight.absmax"], state.get("nested_blocksize")
    if type(size) is not int or size < 1:
        raise ValueError(f"{NF4_STATE} has a nested_blocksize of {size!r}; it must be a positive integer")
    check_tensor("weight.absmax", indices, [torch.uint8], ["blocks"])
    for name, length in (("weight.nested_quant_map", 256), ("weight.nested_absmax", ceil_div(len(indices), size))):
        if name not in tensors:
            raise ValueError(f"{name} is missing")
        check_tensor(name, tensors[name], FLOATS, [length])
    scales = tensors["weight.nested_absmax"].float()[torch.arange(len(indices), device=indices.device) // size]
    return tensors["weight.nested_quant_map"].float()[indices.int()] * scales + state["nested_offset"]
