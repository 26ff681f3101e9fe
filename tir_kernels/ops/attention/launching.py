"""The kernels of attention's forward pass, launched for one problem."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels import runtime
from tir_kernels.kinds import attention as kind
from tir_kernels.ops.attention.problem import Problem
from tir_kernels.ops.attention.programs import Program, program_of_mask
from tir_kernels.specs import Attention, DivideKeys, Merge
from tir_kernels.specs.attention import TABLE_COLUMNS

attention_spec = cache(Attention)


class Results(NamedTuple):
    out: Tensor
    lse: Tensor
    stats: Tensor


def launch(
    problem: Problem,
    results: Results,
    query_offsets: Tensor | None = None,
    program: Program | None = None,
    true_peaks: bool = False,
) -> None:
    """`query_offsets` say where each sequence's queries lie, for a cache whose sequences differ in their number."""
    is_packed, shared_values = query_offsets is not None, problem.has_shared_values
    inputs = problem.arguments(shared_values)
    program, has_sinks = program or program_of_mask(problem, inputs), problem.sinks is not None
    spec = attention_spec(*problem.features(), has_sinks, shared_values, is_packed, true_peaks, **program.features())
    if is_packed:
        inputs |= {"QOffsets": query_offsets, "longest_L": problem.longest_query}
    launcher = runtime.select(spec, problem.sizes, results.out.device)
    inputs |= program.arguments(launcher, problem, is_sorted=not launcher.config.split)
    if launcher.config.split:
        decode(launcher, problem, inputs, results)
        return
    if is_packed:
        # A sequence with one query would waste a tile of 128, and no other thread block would share its keys.
        short = problem._replace(longest_query=kind.most_decoded(problem.sizes))
        decoder = runtime.select(spec, short.sizes, results.out.device)
        if decoder.config.split:
            decode(decoder, short, inputs | {"longest_L": short.longest_query}, results)
        inputs["fewest_L"] = short.longest_query + 1 if decoder.config.split else 0
    out, lse, stats = results
    running = runtime.scratch(lse.new_empty(out.shape)) if launcher.config.chunk else None
    launcher(**inputs, Sinks=problem.sinks, Out=out, Stats=stats, Lse=lse, Running=running)


def decode(launcher: runtime.Launcher, problem: Problem, inputs: dict[str, Any], results: Results) -> None:
    """Thread blocks share each sequence's keys, and `merge` joins their parts in a fixed order."""
    spec: Any = launcher.kernel.spec
    (B, H, _, L, _), (out, lse, stats), device = problem.sizes, results, results.out.device

    def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return runtime.scratch(lse.new_empty(shape, dtype=dtype))

    on_device, slots = kind.division(spec, launcher.config, problem.sizes, runtime.card_of(device))
    slot_table, shares = (scratch(rows if on_device else 0, TABLE_COLUMNS, dtype=torch.int32) for rows in (slots, B))
    if on_device:
        is_varlen = problem.layout == "varlen"
        divide = runtime.select(DivideKeys("float32", spec.has_packed_queries, is_varlen), (), device)
        divide(
            Slots=slot_table,
            Shares=shares,
            Keys=problem.second if is_varlen else problem.first,
            key_limit=problem.key.shape[2] if is_varlen else problem.longest_key,
            longest_L=L,
            before=problem.before,
            QOffsets=inputs.get("QOffsets"),
            tokens=problem.query.shape[2] if spec.has_packed_queries else None,
        )
    parts, part_stats = scratch(slots, H, L, out.shape[3]), scratch(slots, H, L, 2)
    launcher(**inputs, Slots=None if problem.layout == "dense" else slot_table, Out=parts, Stats=part_stats)
    runtime.select(Merge(spec.dtype, sinks=spec.sinks), (B * H * L * out.shape[3],), device)(
        Parts=parts,
        PartStats=part_stats,
        Shares=shares,
        sequences=B,
        unit=1.0 if spec.scales_scores else problem.scale,
        Sinks=problem.sinks,
        Out=out,
        Stats=stats,
        Lse=lse,
    )
