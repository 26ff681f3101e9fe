"""The operators of programmable attention: its two passes, and the one that finds a block mask's blocks."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.ops.attention.backward import Kernels, refuse
from tir_kernels.ops.attention.forward import allocate_results, fill_results
from tir_kernels.ops.attention.problem import UNBOUNDED, Problem, empty_like_heads
from tir_kernels.ops.attention.programs import Lists, Program, allocate_kinds
from tir_kernels.ops.library import Operator
from tir_kernels.ops.tensors import zero
from tir_kernels.ops.tracer import differentiate, kernel_arguments
from tir_kernels.runtime.plans import logged
from tir_kernels.specs import CPU, ClassifyBlocks
from tir_kernels.specs.attention import SCORE
from tir_kernels.specs.expression import READ, parse

MOST_CAPTURED = 16  # tensors. Each has a place in the schemas, since autograd does not look inside a list.
# A learnt tensor's elements each get up to so many float32 sums, which keeps atomics apart, and all of them so many.
MOST_COPIES, FEWEST_SUMS, MOST_SUMS, SCORES_PER_SUM = 4096, 2**18, 2**24, 128

LISTS = [f"{full}{side}_{part}" for side in ("kv", "q") for full in ("", "full_") for part in ("num_blocks", "indices")]
CAPTURED = ", ".join(f"Tensor? captured{slot}" for slot in range(MOST_CAPTURED))
SCHEMA = (
    f"Tensor query, Tensor key, Tensor value, {CAPTURED}, {', '.join(f'Tensor? {name}' for name in LISTS)}, "
    "str? score_mod, str? mask_mod, Scalar[] numbers, SymInt[] block_size, float scale, bool true_peaks"
)
FIRST_CAPTURED, FIRST_LIST = 3, 3 + MOST_CAPTURED
FIRST_SCALAR = FIRST_LIST + len(LISTS)


def parse_arguments(arguments: Sequence[Any]) -> tuple[Problem, Program, Sequence[Any]]:
    """Also gives the arguments from `true_peaks` on."""
    (query, key, value), captured = arguments[:FIRST_CAPTURED], arguments[FIRST_CAPTURED:FIRST_LIST]
    lists, (score_mod, mask_mod, numbers, block, scale, *rest) = (
        arguments[FIRST_LIST:FIRST_SCALAR],
        arguments[FIRST_SCALAR:],
    )
    sides = (None if side[0] is None else Lists(*side) for side in (lists[:4], lists[4:]))
    absent = dict.fromkeys(("mask", "sinks", "seed", "head_values", "first", "second", "formula"))
    plain = {"before": UNBOUNDED, "after": UNBOUNDED, "bottom_right": False, "softcap": 0.0, "dropout_p": 0.0}
    fields: dict[str, Any] = absent | plain | {"longest_query": query.shape[2], "longest_key": key.shape[2]}
    problem = Problem(query, key, value, layout="dense", scale=scale, **fields)
    return problem, Program(score_mod, mask_mod, captured, numbers, block, *sides), rest


def allocate(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(allocate_results(parse_arguments(arguments)[0], keep_stats=True, is_packed=False))


def compute(*arguments: Any) -> tuple[Tensor, ...]:
    problem, program, (true_peaks,) = parse_arguments(arguments)
    results = allocate_results(problem, keep_stats=True, is_packed=False)
    return fill_results(problem, results, program=program, true_peaks=true_peaks)


def save(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    out, _, stats = outputs
    ctx.save_for_backward(*inputs[:FIRST_SCALAR], out, stats)
    ctx.scalars = inputs[FIRST_SCALAR:]
    ctx.mark_non_differentiable(stats)


def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, grad_stats: None) -> list[Tensor | None]:
    *tensors, out, stats = ctx.saved_tensors
    score_mod, captured = ctx.scalars[0], tensors[FIRST_CAPTURED:FIRST_LIST]
    read = {node.slot for node in parse(score_mod).nodes if node.operation == READ} if score_mod else ()
    learnt = [slot for slot in sorted(read) if ctx.needs_input_grad[FIRST_CAPTURED + slot]]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    deterministic = torch.are_deterministic_algorithms_enabled()
    if deterministic and learnt and out.is_cuda:
        refuse_determinism()
    *grads, flat = flex_attention_backward(
        *tensors, *ctx.scalars, out, stats, grad_out, grad_lse, learnt, deterministic
    )
    grads += [None] * MOST_CAPTURED
    for slot, part in zip(
        learnt, flat.split([captured[slot].numel() for slot in learnt]) if learnt else (), strict=True
    ):
        grads[FIRST_CAPTURED + slot] = part.view(captured[slot].shape).to(captured[slot].dtype)
    return [grad if wants else None for grad, wants in zip(grads, ctx.needs_input_grad, strict=False)]


def refuse_determinism() -> None:
    """As PyTorch does for its own operators."""
    message = "flex_attention has no deterministic gradient for a tensor that score_mod reads: it is summed by atomics"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(f"{message}. Detach it, or call torch.use_deterministic_algorithms(True, warn_only=True)")
    warnings.warn(message, stacklevel=2)


def allocate_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """Of the query, the key and the value; then those of the learnt tensors, end to end in float32."""
    problem, program, (*_, learnt, _) = parse_arguments(arguments)
    flat = problem.query.new_empty(sum(program.tensors[slot].numel() for slot in learnt), dtype=torch.float32)
    return *(empty_like_heads(x, x.shape[3]) for x in problem[:3]), flat


def compute_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    problem, program, (_, out, stats, grad_out, grad_lse, learnt, deterministic) = parse_arguments(arguments)
    *grads, flat = results = tuple(map(runtime.scratch, allocate_gradients(*arguments)))
    if problem.is_empty or not out.numel():
        for grad in filter(Tensor.numel, results):
            zero(grad)
        return results
    if program.by_queries and not program.by_keys:
        raise ValueError(
            "block_mask has no q_indices, which the backward pass needs: make it with compute_q_blocks=True"
        )
    sums = {slot: zero_sums(program.tensors[slot], problem.count_scores()) for slot in learnt}
    kernels = FlexKernels(problem, out, stats, grad_out, grad_lse)
    kernels.program, kernels.sums = program, sums
    if deterministic or runtime.card_of(out.device) == CPU:
        kernels.one_side_at_a_time(dict(zip("qkv", grads, strict=True)), "qkv")
    else:
        kernels.all_gradients(dict(zip("qkv", grads, strict=True)))
    if sums:
        write_totals(flat, *sums.values())
    return results


def zero_sums(x: Tensor, scores: int) -> Tensor:
    """See `definitions.attention.learning`. More sums mean fewer atomics on each, but must be zeroed and added up."""
    room = min(max(scores // SCORES_PER_SUM, FEWEST_SUMS), MOST_SUMS)
    copies = min(1 << max(room // x.numel(), 1).bit_length() - 1, MOST_COPIES)
    sums = runtime.scratch(x.new_empty((*(x.shape or (1,)), copies), dtype=torch.float32))
    zero(sums)
    return sums


@logged
def write_totals(flat: Tensor, *all_sums: Tensor) -> None:
    for part, sums in zip(flat.split([x.numel() // x.shape[-1] for x in all_sums]), all_sums, strict=True):
        torch.sum(sums.flatten(0, -2), 1, out=part)


class FlexKernels(Kernels):
    """The kernel that finds the keys' gradient also adds to the learnt tensors' `sums`, which are by slot."""

    sums: dict[int, Tensor]

    def extras(self, gradients: str) -> tuple[dict[str, Any], dict[str, Any]]:
        slots, score_mod = tuple(self.sums), self.program.score_mod
        fields = self.program.features() | {"learnt": sum(1 << slot for slot in slots)}
        fields["score_mod"] = score_mod and differentiate(score_mod, (SCORE,), slots)
        return fields, {f"CapturedSums{slot}": self.sums[slot] for slot in slots if "k" in gradients}


def flops(*arguments: Any) -> int:
    """Hidden scores count too, as for PyTorch's own."""
    problem = parse_arguments(arguments)[0]
    return 2 * problem.count_scores() * (problem.query.shape[3] + problem.value.shape[3])


def backward_flops(*arguments: Any) -> int:
    problem = parse_arguments(arguments)[0]
    return 2 * problem.count_scores() * (3 * problem.query.shape[3] + 2 * problem.value.shape[3])


flex_attention = Operator(f"flex_attention({SCHEMA}) -> (Tensor, Tensor, Tensor)", compute, allocate)
flex_attention.differentiate(save, backward, replay_backward=True)
flex_attention.count_flops(flops)

REQUEST = "Tensor out, Tensor stats, Tensor grad_out, Tensor? grad_lse, int[] learnt, bool deterministic"
flex_attention_backward = Operator(
    f"flex_attention_backward({SCHEMA}, {REQUEST}) -> (Tensor, Tensor, Tensor, Tensor)",
    compute_gradients,
    allocate_gradients,
)
flex_attention_backward.differentiate(lambda ctx, inputs, outputs: None, refuse)
flex_attention_backward.count_flops(backward_flops)


def find_blocks(like: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """1 or 0 for each block, which say whether it is partial, and whether it is full.

    `like` is on the device to run on, and the sizes are B, H, L and S.
    """
    *captured, mask_mod, numbers, sizes, block = arguments
    partial, full = map(runtime.scratch, allocate_kinds(like, sizes, block))
    if partial.numel():
        named = kernel_arguments([mask_mod], captured, numbers)
        named |= {"L": sizes[2], "S": sizes[3], "query_block": block[0], "key_block": block[1]}
        spec = ClassifyBlocks("float32", mask_mod=mask_mod)
        runtime.select(spec, (), like.device)(Partial=partial, Full=full, **named)
    return partial, full


classify_blocks = Operator(
    f"classify_blocks(Tensor like, {CAPTURED}, str mask_mod, Scalar[] numbers, SymInt[] sizes, SymInt[] block_size) "
    "-> (Tensor, Tensor)",
    find_blocks,
    lambda like, *arguments: allocate_kinds(like, *arguments[-2:]),
)
