"""`tir-kernels tune`. The tuner is imported where it is used, so that the other commands do not wait for it."""

import math
import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tir_kernels.cli.calls import BUILT_IN, FORMAT_HELP, parse_call
from tir_kernels.cli.options import CARD_HELP, Dtype, Imports, import_kernels, parse_target, plain_errors
from tir_kernels.cli.tracing import traced_on_meta
from tir_kernels.compiler import listing
from tir_kernels.runtime import Target, records, settings
from tir_kernels.runtime.dry_run import Call


def typed_calls(
    words: list[str], target: Target, dtype: str, bits: int, backward: bool, format: str | None
) -> list[Call]:
    """Each operator is followed by the shapes of its tensors."""
    starts = [index for index, word in enumerate(words) if index == 0 or word[:1].isalpha()]
    calls = []
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        call = parse_call(words[start], words[start + 1 : end], dtype, bits, backward, format=format)
        calls += traced_on_meta(call, target).calls
    return calls


def listed_calls(path: Path) -> list[Call]:
    if not (calls := listing.read_calls(path)):
        raise ValueError(f"{path} lists no calls with their sizes: run the program with TIR_KERNELS_RECORD set to it")
    return calls


def tune(
    calls: Annotated[
        list[str] | None,
        Argument(help=f"Operators, each followed by the shapes of its tensors: {', '.join(BUILT_IN)}."),
    ] = None,
    lists: Annotated[
        list[Path] | None,
        Option("--list", help="Tune the calls that TIR_KERNELS_RECORD wrote here.", exists=True, dir_okay=False),
    ] = None,
    imports: Imports = None,
    dtype: Annotated[Dtype, Option(help="Of the tensors.")] = Dtype.float16,
    bits: Annotated[int, Option(help="For quantized_linear and quantized_moe.")] = 4,
    format: Annotated[str | None, Option(help=FORMAT_HELP)] = None,
    backward: Annotated[bool, Option("--backward", help="Include the backward passes.")] = False,
    trials: Annotated[int, Option(help="Candidates for each shape, those of earlier runs included.", min=1)] = 64,
    seconds: Annotated[float | None, Option(help="The time budget.", min=0, show_default="none")] = None,
    kernels: Annotated[int, Option(help="The most that a spec gains. Its first call compiles them all.", min=0)] = 4,
    timeout: Annotated[float, Option(help="Seconds after which a candidate counts as hung.", min=1, max=3600)] = 10,
    jobs: Annotated[int | None, Option("--jobs", "-j", help="Builds.", min=1, show_default="one a core")] = None,
    out: Annotated[
        Path | None, Option(help="The table of records.", dir_okay=False, show_default="TIR_KERNELS_TUNED")
    ] = None,
    work: Annotated[
        Path | None, Option(help="Keeps candidates and trials.", file_okay=False, show_default="in the cache")
    ] = None,
    export: Annotated[
        int | None, Option(help="Measure nothing: write so many candidates a shape into --work.", min=1)
    ] = None,
    card: Annotated[str | None, Option(help=f"With --export: {CARD_HELP}", show_default="the device present")] = None,
    measure: Annotated[bool, Option("--measure", help="Measure the batch in --work. Needs no TVM.")] = False,
) -> None:
    """Search for the fastest configs of some calls, such as: linear 16x4096 14336x4096 attention 4x32x512x128.

    Later calls and builds use what it finds. Run it again to resume or to search further.
    """
    from tir_kernels.tuning import batches, report, session, tasks, verdict
    from tir_kernels.tuning.lab import Lab

    limits = session.Limits(trials, math.inf if seconds is None else seconds, kernels, timeout, jobs or session.CORES)
    os.environ.pop("TIR_KERNELS_RECORD", None)  # the tuner's own calls are not the user's
    winners = None
    abandoned: dict[tasks.Task, str] = {}
    with plain_errors():
        import_kernels(imports)
        if card and not export:
            raise ValueError("--card goes with --export: otherwise the device present is tuned")
        if (export or measure) and work is None:
            raise ValueError("--export and --measure need --work, the folder that is carried between the machines")
        if measure and (calls or lists or export):
            raise ValueError("--measure takes its calls from the batch: drop the shapes, --list and --export")
        target, folder, out = (
            parse_target(card),
            work or settings.cache().folder / "tuning",
            out or settings.tuned_file(),
        )
        if measure:
            chosen, journal, abandoned = batches.measure(folder, target.card, limits)
            ending = f"Copy {journal.path} back, and repeat the command that exported the batch."
        else:
            records.read_document(out)  # one that cannot be extended is refused before the work, not after
            wanted = typed_calls(calls or [], target, dtype, bits, backward, format)
            wanted += [call for path in lists or () for call in listed_calls(path)]
            chosen, skipped = tasks.tasks_for(wanted, target.card, target.arch)
            for (spec, sizes), reason in skipped.items():
                typer.echo(f"{spec} at {'x'.join(map(str, sizes))} is not tuned: {reason}", err=True)
            if not chosen:
                raise ValueError("there is nothing to tune: give calls, such as linear 16x4096 14336x4096, or --list")
            with session.working_in(folder, chosen) as journal:
                if export:
                    count = batches.export(session.pool_for(chosen, journal), export, limits)
                    ending = f"{count} trials await: copy {folder} to the card, and run tune --measure --work on it."
                    ending = ending if count else "The search is complete."
                else:
                    with closing(Lab(journal, target.card, limits.jobs, limits.timeout)) as lab:
                        session.tune(chosen, lab, limits)
                    abandoned, ending = lab.abandoned, f"Every trial is in {journal.path}."
                winners = verdict.write_records(chosen, journal, kernels, out)
                ending = f"{sum(map(bool, winners.values()))} records written to {out}. {ending}"
        typer.echo("\n".join([*report.lines(chosen, journal, winners), ending]))
        report.refuse(abandoned)
