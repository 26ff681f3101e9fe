"""The saved form of a weight. It knows nothing of the kernels' layout, and each version must load for good."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.quantization.checks import INDICES, check_range, check_tensor, read_options
from tir_kernels.quantization.fields import join_fields, split_fields
from tir_kernels.quantization.plain import Plain, ceil_div, read_codes
from tir_kernels.specs.formats import INTEGERS, NAMED

# The version tells the format, so a release that does not know a format refuses it, and does not read it as integers.
VERSION, STACK_VERSION = INTEGERS[4].version, 2  # of integers; the second is the first with a leading axis of experts
FORMATS = {form.version: name for name, form in NAMED.items()}  # with or without that axis
KEYS = ("format_version", "shape", "bits", "group_size", "codes", "scales", "zeros", "permutation")


def write_state(plain: Plain) -> dict[str, Tensor]:
    """Contiguous tensors that own their memory, as safetensors wants them.

    What a weight lacks is saved empty, so that a key which gets lost is an error and not another weight.
    """
    codes = plain.codes
    whole_bytes = F.pad(codes, (0, 1)) if plain.bits == 4 and codes.shape[-1] % 2 else codes
    version = STACK_VERSION if codes.ndim == 3 and plain.format is None else plain.weight_format.version
    header = {"format_version": version, "shape": plain.shape, "bits": plain.bits, "group_size": plain.group_size or -1}
    data = {
        "codes": join_fields(whole_bytes, plain.bits),
        "scales": plain.scales,
        "zeros": codes.new_empty(0) if plain.zeros is None else plain.zeros,
        "permutation": codes.new_empty(0, dtype=torch.int32) if plain.permutation is None else plain.permutation,
    }
    return {key: torch.tensor(value, device="cpu") for key, value in header.items()} | {
        key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in data.items()
    }


def marker() -> Tensor:
    """What a saved transformers model has as a quantized layer's `weight`, beside the keys of its state.

    A loader that does not know the format would pass over those keys, find no weight and draw a random one. A weight
    of the wrong shape stops it.
    """
    return torch.empty(0, dtype=torch.uint8)


def is_marker(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.shape == (0,)


def check_version(state: Mapping[str, Tensor]) -> None:
    if (version := _integer(state, "format_version")) not in (STACK_VERSION if _is_stack(state) else VERSION, *FORMATS):
        others = ", ".join(f"{number} for {name}" for number, name in FORMATS.items())
        raise ValueError(
            f"format_version is {version}; this release of tir-kernels reads version {VERSION}, or {STACK_VERSION} "
            f"for a stack of experts, and {others}. A later version needs a later release"
        )


def read_state(state: Mapping[str, Tensor]) -> Plain:
    check_version(state)
    bits, size = _integer(state, "bits"), _integer(state, "group_size")
    group_size = None if size == -1 else size
    format, permutation = FORMATS.get(int(state["format_version"])), _optional(state["permutation"])
    read_options(bits, group_size, format=format)
    check_tensor("shape", state["shape"], INDICES, [3 if _is_stack(state) else 2])
    *stack, out_features, in_features = state["shape"].tolist()
    columns = in_features
    if format and isinstance(permutation, Tensor) and permutation.ndim:  # see `Plain.inputs`
        columns = max(columns, permutation.shape[-1])
    check_tensor("codes", state["codes"], [torch.uint8], [*stack, out_features, ceil_div(columns * bits, 8)])

    codes = split_fields(state["codes"], bits)[..., :columns]
    plain = read_codes(codes, state["scales"], _optional(state["zeros"]), bits, group_size, format)
    if permutation is not None:
        check_tensor("permutation", permutation, INDICES, [*stack, columns], codes.device)
        if columns > in_features:
            check_range("permutation", permutation, in_features)
            return plain._replace(permutation=permutation, inputs=in_features)
        if not codes.is_meta and (permutation.sort().values != torch.arange(in_features, device=codes.device)).any():
            raise ValueError(f"permutation must hold each of 0 to {in_features - 1} once")
    return plain._replace(permutation=permutation)


def _is_stack(state: Mapping[str, Tensor]) -> bool:
    return isinstance(shape := state.get("shape"), Tensor) and shape.shape == (3,)


def _integer(state: Mapping[str, Tensor], key: str) -> int:
    check_tensor(key, state[key], INDICES, [])
    return int(state[key])


def _optional(tensor: Tensor) -> Tensor | None:
    return None if isinstance(tensor, Tensor) and tensor.shape == (0,) else tensor
