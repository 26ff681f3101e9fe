"""Tensor parallelism: a packed weight whose tensors are DTensors. Imported only once a layer holds some.

A weight is cut between whole tiles and groups, so each rank's part is itself a packed weight, and the kernels run on it
as they are. A weight that cannot be cut so stays whole on every rank, which gives the same result and saves nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from tir_kernels.quantization.layout import Packed, is_distributed
from tir_kernels.quantization.weight import layer_product
from tir_kernels.specs.packing import TILE_OUTPUTS, tile_depth

WHOLE = Replicate()
# The words, scales and zero points all have the inputs along their first axis and the outputs along their second.
BY_INPUTS, BY_OUTPUTS = Shard(0), Shard(1)


def can_cut(packed: Packed, cut: Placement, ranks: int) -> bool:
    if cut == BY_OUTPUTS:
        return packed.out_features % (ranks * TILE_OUTPUTS) == 0
    step = math.lcm(tile_depth(packed.bits), packed.group_size or 1)
    # Under act-order a rank's columns of codes would need the inputs of other ranks.
    return cut == BY_INPUTS and packed.permutation is None and packed.in_features % (ranks * step) == 0


def cut_for(placements: Sequence[Placement]) -> Placement:
    """The placement of the words, from that of the [N, K] matrix."""
    if len(placements) != 1:
        raise ValueError(f"the mesh has {len(placements)} axes; a quantized layer is sharded over one, as mesh['tp']")
    if placements[0].is_replicate():
        return WHOLE
    return BY_OUTPUTS if placements[0].is_shard(0) else BY_INPUTS


def distribute(packed: Packed, mesh: DeviceMesh, cut: Placement) -> Packed:
    """From a weight that is whole on each rank."""
    cut = cut if can_cut(packed, cut, mesh.size()) else WHOLE
    placements = {"words": cut, "scales": cut, "zeros": cut, "permutation": WHOLE}
    if cut == BY_INPUTS and packed.group_size is None:  # the one group lies on all ranks
        placements |= {"scales": WHOLE, "zeros": WHOLE}
    parts = {name: part_of(tensor, mesh, [placements[name]]) for name, tensor in packed.tensors().items()}
    return packed._replace(**parts)


def part_of(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Any:
    # Every rank has the whole, so nothing is sent. The part is copied, as a view would keep the whole in memory.
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None).clone(memory_format=torch.contiguous_format)


def shard(packed: Packed, mesh: DeviceMesh, placements: Sequence[Placement]) -> Packed:
    """`placements` are those of the [N, K] matrix."""
    whole = packed.map(lambda tensor: tensor.full_tensor() if is_distributed(tensor) else tensor)
    return distribute(whole, mesh, cut_for(placements))


def assemble(part: Packed, like: Any) -> Packed:
    """From this rank's part, which was quantized alone. `like` is a DTensor laid out as the [N, K] matrix."""
    mesh, cut = like.device_mesh, cut_for(like.placements)
    packed = part._replace(out_features=like.shape[0], in_features=like.shape[1])
    if cut != WHOLE and (not can_cut(packed, cut, mesh.size()) or (cut == BY_INPUTS and part.group_size is None)):
        raise ValueError(
            f"a weight of shape {list(like.shape)} cannot be quantized in {mesh.size()} parts: each must be whole "
            f"tiles of {TILE_OUTPUTS} outputs by {tile_depth(part.bits)} inputs, and whole groups of {part.group_size}"
        )
    return packed.map(lambda tensor: DTensor.from_local(tensor, mesh, [cut], run_check=False))


def distribute_like(new: Packed, old: Packed) -> Packed:
    words: Any = old.words
    if is_distributed(old.scales):
        return distribute(new, words.device_mesh, words.placements[0])
    return new._replace(words=part_of(new.words, words.device_mesh, words.placements))  # FSDP2 shards only these


def shard_for(input: Any, packed: Packed) -> Packed | None:
    """The weight cut by outputs, if it is still whole on each rank and so is the input. Otherwise None.

    PyTorch's ColwiseParallel shards only a layer's parameters and replicates its buffers, so we learn of it here.
    """
    scales: Any = packed.scales
    if not (is_distributed(input) and is_distributed(scales)) or input.placements != (WHOLE,):
        return None
    if cut_of(packed) != WHOLE or not can_cut(packed, BY_OUTPUTS, input.device_mesh.size()):
        return None
    with torch.inference_mode(False):  # the layer keeps these tensors
        return shard(packed, input.device_mesh, [Shard(0)])


def cut_of(packed: Packed) -> Placement:
    words: Any = packed.words
    if not is_distributed(packed.scales) or words.device_mesh.ndim != 1:
        raise RuntimeError("the layer's codes are sharded by FSDP2, which gathers them only inside the module's call")
    return words.placements[0]


def local_part(packed: Packed) -> Packed:
    words: Any = packed.words
    cut, ranks = cut_of(packed), words.device_mesh.size()
    return packed.map(DTensor.to_local)._replace(
        out_features=packed.out_features // (ranks if cut == BY_OUTPUTS else 1),
        in_features=packed.in_features // (ranks if cut == BY_INPUTS else 1),
    )


def sharded_product(input: Any, bias: Any, dtype: torch.dtype, packed: Packed, fp8_activations: bool) -> Tensor:
    """A DTensor input gives a DTensor. An ordinary one is this rank's part, and gives this rank's part."""
    words: Any = packed.words
    mesh, cut, part = words.device_mesh, cut_of(packed), local_part(packed)

    def product(input: Tensor, bias: Tensor | None) -> Tensor:
        return layer_product(input, bias, dtype, *part, fp8_activations=fp8_activations)

    if not is_distributed(input):
        return product(input, bias.to_local() if is_distributed(bias) else bias)

    features: Placement = Shard(input.ndim - 1)
    if cut == BY_OUTPUTS:  # each rank's outputs add to the gradient of the whole input
        local, result = input.redistribute(mesh, [WHOLE]).to_local(grad_placements=[Partial()]), features
    elif cut == BY_INPUTS:
        local, result = input.redistribute(mesh, [features]).to_local(), Partial()
    else:
        local, result = input.redistribute(mesh, [WHOLE]).to_local(), WHOLE
    output = DTensor.from_local(product(local, None), mesh, [result], run_check=False)
    return output if bias is None else output + bias.to(output.dtype)
