"""The saved form of a weight. It knows nothing of the kernels' layout, and each version must load for good."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from tir_kernels.quantization.checks import INDICES, check_scheme, check_tensor
from tir_kernels.quantization.fields import join_fields, split_fields
from tir_kernels.quantization.plain import Plain, ceil_div, read_codes

VERSION, STACK_VERSION = 1, 2  # the second is the first with a leading axis of experts
KEYS = ("format_version", "shape", "bits", "group_size", "codes", "scales", "zeros", "permutation")


def write_state(plain: Plain) -> dict[str, Tensor]:
    """Contiguous tensors that own their memory, as safetensors wants them.

    What a weight lacks is saved empty, so that a key which gets lost is an error and not another weight.
    """
    codes = plain.codes
    whole_bytes = F.pad(codes, (0, 1)) if plain.bits == 4 and codes.shape[-1] % 2 else codes
    version = STACK_VERSION if codes.ndim == 3 else VERSION
    header = {"format_version": version, "shape": codes.shape, "bits": plain.bits, "group_size": plain.group_size or -1}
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
    is_stack = isinstance(shape := state.get("shape"), Tensor) and shape.shape == (3,)
    if (version := _integer(state, "format_version")) != (STACK_VERSION if is_stack else VERSION):
        raise ValueError(
            f"format_version is {version}; this release of tir-kernels reads version {VERSION}, or {STACK_VERSION} "
            "for a stack of experts, and a later version needs a later release"
        )


def read_state(state: Mapping[str, Tensor]) -> Plain:
    check_version(state)
    bits, size = _integer(state, "bits"), _integer(state, "group_size")
    group_size = None if size == -1 else size
    check_scheme(bits, group_size)
    check_tensor("shape", state["shape"], INDICES, [3 if int(state["format_version"]) == STACK_VERSION else 2])
    *stack, out_features, in_features = state["shape"].tolist()
    check_tensor("codes", state["codes"], [torch.uint8], [*stack, out_features, ceil_div(in_features * bits, 8)])

    codes = split_fields(state["codes"], bits)[..., :in_features]
    plain = read_codes(codes, state["scales"], _optional(state["zeros"]), bits, group_size)
    if (permutation := _optional(state["permutation"])) is not None:
        check_tensor("permutation", permutation, INDICES, [*stack, in_features], codes.device)
        if not codes.is_meta and (permutation.sort().values != torch.arange(in_features, device=codes.device)).any():
            raise ValueError(f"permutation must hold each of 0 to {in_features - 1} once")
    return plain._replace(permutation=permutation)


def _integer(state: Mapping[str, Tensor], key: str) -> int:
    check_tensor(key, state[key], INDICES, [])
    return int(state[key])


def _optional(tensor: Tensor) -> Tensor | None:
    return None if isinstance(tensor, Tensor) and tensor.shape == (0,) else tensor
