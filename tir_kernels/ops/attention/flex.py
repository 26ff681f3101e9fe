"""flex_attention and create_block_mask: drop-ins for those of `torch.nn.attention.flex_attention`.

That module takes seconds to import, so it is imported only to make one of its objects.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels.kinds.fitting import cover
from tir_kernels.ops import checks
from tir_kernels.ops.attention import flex_operators
from tir_kernels.ops.attention.entries import NAMES
from tir_kernels.ops.attention.flex_operators import LISTS, MOST_CAPTURED
from tir_kernels.ops.attention.options import check_heads, inputs, positive_scale
from tir_kernels.ops.library import needs_gradient
from tir_kernels.ops.replay import replayed
from tir_kernels.ops.shortcuts import step
from tir_kernels.ops.tracer import Captures, trace
from tir_kernels.specs.attention import BLOCK_UNITS

INPUTS = ("float32", "int64", "int64", "int64", "int64")  # the score, then the batch, head, query and key
SIDE = len(LISTS) // 2  # so many lists are by blocks of queries, and as many more by blocks of keys
NO_LISTS = (None,) * len(LISTS)
WHOLE = 2**30  # the size of block with which PyTorch says that there is no mask, whatever the lengths


def trace_mask(mask_mod: Any, captures: Captures) -> str:
    if not callable(mask_mod):
        raise TypeError(f"mask_mod is a {type(mask_mod).__name__}; it must be a function of (b, h, q_idx, kv_idx)")
    return trace(lambda score, *positions: mask_mod(*positions), "mask_mod", INPUTS, "bool", captures)


def padded(tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    if len(tensors) > MOST_CAPTURED:
        raise ValueError(f"the formulas use {len(tensors)} tensors; they may use up to {MOST_CAPTURED}")
    return *tensors, *(None,) * (MOST_CAPTURED - len(tensors))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Attention with score_mod(score, b, h, q_idx, kv_idx) in place of each score, over the blocks of a BlockMask.

    Queries are [B, H, L, D], and keys and values [B or 1, Hkv, S, D]. The formulas are plain PyTorch. The tensors and
    numbers that they use are read anew at each call, and a tensor that needs a gradient gets one.
    return_lse: also give the float32 log-sum-exp, [B, H, L]. A row with no key has output 0 and LSE -inf.
    return_aux: PyTorch's AuxRequest, for (output, AuxOutput).
    kernel_options: ignored.
    """
    if not isinstance(query, Tensor):
        checks.tensor("query", query, checks.FLOATS)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; pass only return_aux=AuxRequest(lse=True)")
    captures = Captures(query.device)
    score_text = None if score_mod is None else trace(score_mod, "score_mod", INPUTS, "float32", captures)
    if block_mask is None:
        mask_text, block, lengths, lists = None, (), (), NO_LISTS
    elif not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; it must be a BlockMask")
    else:
        mask_text, block = trace_mask(block_mask.mask_mod, captures), tuple(block_mask.BLOCK_SIZE)
        lengths = tuple(block_mask.seq_lengths)
        lists = tuple([getattr(block_mask, name) for name in LISTS])
    wants_peaks = return_aux is not None and bool(return_aux.max_scores)
    options = score_text, mask_text, tuple(captures.numbers), block, lengths, scale, bool(enable_gqa), wants_peaks
    out, lse, stats = replayed(checked_flex_attention, query, key, value, *options, *lists, *captures.tensors)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    peaks = None
    if wants_peaks:  # without a score_mod, the kernels keep q . k
        unit = 1.0 if score_mod is not None else positive_scale(query.detach(), scale)[1]
        peaks = torch.where(lse.isneginf(), -torch.inf, stats[..., 0] * unit)
    return out, AuxOutput(lse if return_aux.lse else None, peaks)


def checked_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: str | None,
    mask_mod: str | None,
    numbers: Sequence[Any],
    block: Sequence[int],
    lengths: Sequence[int],
    scale: float | None,
    enable_gqa: bool,
    wants_peaks: bool,
    *tensors: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`tensors` are the block mask's lists and then the captured ones, side by side so that `replayed` sees each."""
    query, key, value = inputs(NAMES, (query, key, value), "B, heads, length, D")
    check_heads(NAMES, query, key, value)
    same_heads = enable_gqa or key.shape[1] == query.shape[1]
    checks.shape("key", key, same_heads, f"have the query's {query.shape[1]} heads, unless enable_gqa is true")
    if key.shape[0] != query.shape[0]:
        checks.shape("key", key, key.shape[0] == 1, "have the query's batch size, or 1")
        key, value = (step(Tensor.expand, x, query.shape[0], -1, -1, -1) for x in (key, value))
    lists, captured = tensors[: len(LISTS)], padded(tensors[len(LISTS) :])
    if block:
        lists = tuple(checked_lists(lists, block, lengths, query, key))
        if lists[SIDE] is None and needs_gradient(query, key, value, *captured):
            lists = (*lists[:SIDE], *lists_by_keys(lists[:SIDE], block, query, key))
    query, scale = positive_scale(query, scale)
    scalars = score_mod, mask_mod, list(numbers), list(block), scale, wants_peaks
    return flex_operators.flex_attention(query, key, value, *captured, *lists, *scalars)


def checked_lists(
    lists: Sequence[Any], block: Sequence[int], lengths: Sequence[int], query: Tensor, key: Tensor
) -> list[Tensor | None]:
    """In int32, with dimensions for the batch and the heads.

    Lists by keys that are too short are dropped. `BlockMask.from_kv_blocks` takes the width of `kv_indices` for the
    number of blocks of keys, which it is not where each row lists only its best few.
    """
    sizes = query.shape[2], key.shape[2]
    if any(size <= 0 or size % BLOCK_UNITS[0] for size in block):
        raise ValueError(f"block_mask has BLOCK_SIZE {tuple(block)}; both must be multiples of {BLOCK_UNITS[0]}")
    if tuple(lengths) != sizes and tuple(block) != (WHOLE, WHOLE):
        raise ValueError(f"block_mask was made for lengths {tuple(lengths)}; it must be made for {sizes}")
    lines = [cover(size, height) for size, height in zip(sizes, block, strict=True)]
    if isinstance(counts := lists[SIDE], Tensor) and counts.ndim and counts.shape[-1] < lines[1]:
        lists = (*lists[:SIDE], *NO_LISTS[SIDE:])
    result: list[Tensor | None] = []
    for n, (name, x) in enumerate(zip(LISTS, lists, strict=True)):
        if x is not None:
            side, rank, name = n // SIDE, 3 + n % 2, f"block_mask.{name}"
            checks.tensor(name, x, (torch.int32, torch.int64), query)
            if x.dtype != torch.int32 or x.ndim < rank:
                x = step(lambda x, rank: x.to(torch.int32)[(None,) * (rank - x.ndim)], x, rank)
            fits = x.ndim == rank and all(x.shape[axis] == 1 or x.shape[axis] >= query.shape[axis] for axis in (0, 1))
            fits = fits and x.shape[2] >= lines[side] and (x.shape[-1] > 0 or 0 in sizes)
            fits = fits and (n % SIDE == 0 or x.shape[:3] == result[SIDE * side].shape)  # type: ignore[union-attr]
            checks.shape(name, x, fits, f"start with [1 or {query.shape[0]}, 1 or {query.shape[1]}, {lines[side]}]")
        result.append(x)
    return result


def lists_by_keys(by_queries: Sequence[Any], block: Sequence[int], query: Tensor, key: Tensor) -> list[Tensor | None]:
    """The backward pass needs them, and a block mask need not have them."""
    lines = cover(query.shape[2], block[0]), cover(key.shape[2], block[1])
    result: list[Tensor | None] = []
    for counts, indices in (by_queries[:2], by_queries[2:]):  # of the partial blocks, and of the full ones
        result += (None, None) if counts is None else step(transposed, counts, indices, *lines)
    return result


def transposed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """A row's entries past its count may hold anything, so they go to a spare column."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    targets = torch.where(is_listed & (indices >= 0) & (indices < columns), indices, columns).long()
    present = counts.new_zeros((*counts.shape, columns + 1)).scatter(-1, targets, 1)
    return listed(present[:, :, :rows, :columns].mT)


def create_block_mask(
    mask_mod: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
) -> Any:
    """PyTorch's BlockMask for mask_mod(b, h, q_idx, kv_idx), made by one kernel that keeps nothing for each score.

    B or H may be None if the mask is the same along it. The device is by default the current GPU, or else the CPU.
    _compile: ignored. separate_full_blocks: if false, full blocks are listed as partial ones.
    """
    from torch.nn.attention.flex_attention import BlockMask

    given = {"B": 1 if B is None else B, "H": 1 if H is None else H, "Q_LEN": Q_LEN, "KV_LEN": KV_LEN}
    sizes = [checks.natural(name, size) for name, size in given.items()]
    pair = BLOCK_SIZE if isinstance(BLOCK_SIZE, tuple | list) else (BLOCK_SIZE, BLOCK_SIZE)
    block = [checks.natural("BLOCK_SIZE", size) for size in pair]
    if len(block) != 2 or not all(0 < size <= WHOLE for size in block):
        raise ValueError(f"BLOCK_SIZE is {BLOCK_SIZE}; it must be a size from 1 to {WHOLE}, or a pair of them")
    checks.lengths("B, H, Q_LEN and KV_LEN", *sizes)
    like = torch.zeros(1, device=("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    captures = Captures(like.device)
    text = trace_mask(mask_mod, captures)
    captured = padded([x.detach() for x in captures.tensors])
    kinds = flex_operators.classify_blocks(like, *captured, text, captures.numbers, sizes, block)
    partial, full = kinds if separate_full_blocks else (kinds[0] | kinds[1], None)
    sides = partial, full, partial.mT, None if full is None else full.mT
    lists = [part for x in sides for part in ((None, None) if x is None else listed(x))]
    named: dict[str, Any] = dict(zip(LISTS, lists, strict=True))
    return BlockMask(seq_lengths=(sizes[2], sizes[3]), BLOCK_SIZE=tuple(block), mask_mod=mask_mod, **named)


def listed(present: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each line has, and their numbers, followed by those of the others."""
    order = present.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return present.sum(-1, dtype=torch.int32).contiguous(), order.to(torch.int32, memory_format=torch.contiguous_format)
