"""`tir-kernels build`."""

import json
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from tir_kernels.cli.options import CARD_HELP, Dtype, parse_card, plain_errors
from tir_kernels.cli.tracing import common_calls, trace
from tir_kernels.compiler import listing, manifest
from tir_kernels.compiler.batch import Plan, build_all
from tir_kernels.compiler.link import ARCHS, runs_on
from tir_kernels.compiler.store import Store
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.runtime import Target, records
from tir_kernels.specs import CARDS, CPU, AttentionBackward, Card, Kernel, QueryGradient, Spec
from tir_kernels.specs.attention import HEAD_DIMS

COMMON_OPERATORS = ["gemm", "attention", "quantized_matmul"]
COMMON_DTYPES = ["float16", "bfloat16"]
COMMON_HEAD_DIMS = [64, 128]


class Keep(StrEnum):
    tir = "tir"
    cuda = "cuda"
    ptx = "ptx"


@dataclass(frozen=True)
class Filter:
    """An empty list restricts nothing."""

    operators: list[str]
    dtypes: list[str]
    head_dims: list[int]

    def __post_init__(self) -> None:
        for operator in self.operators:
            if operator not in Spec.by_operator:
                raise ValueError(f"--operator is {operator!r}, but must be one of {', '.join(Spec.by_operator)}")

    def admits(self, spec: Spec) -> bool:
        buckets = [min(bucket for bucket in HEAD_DIMS if bucket >= dim) for dim in self.head_dims]
        wanted: dict[str, list] = {"operator": self.operators, "dtype": self.dtypes, "head_dim": buckets}
        return all(getattr(spec, name) in values for name, values in wanted.items() if values and hasattr(spec, name))

    def common_specs(self, target: Target) -> list[Spec]:
        return [
            kernel.spec
            for operator in self.operators or COMMON_OPERATORS
            for dtype in self.dtypes or COMMON_DTYPES
            for call in common_calls(operator, getattr(torch, dtype), self.head_dims or COMMON_HEAD_DIMS)
            for kernel in trace(call, target)
        ]


def _cards(arch: str, named: list[Card]) -> list[Card]:
    if arch == "cpu":
        return [CPU]
    if arch not in ARCHS:
        raise ValueError(f"--arch is {arch!r}, but must be one of {', '.join(ARCHS)}, cpu")
    for card in named:
        if not runs_on(arch, card.capability):
            raise ValueError(f"{card.name} has capability {card.capability}, but {arch} needs {ARCHS[arch]}")
    if not named:
        return [card for card in dict.fromkeys([*CARDS.values(), *records.cards()]) if runs_on(arch, card.capability)]
    # Records go by a card's full name, of which "A100" stands for several.
    kinds = {(card.capability, card.multiprocessors) for card in named}
    return [*named, *(card for card in records.cards() if (card.capability, card.multiprocessors) in kinds)]


def _given_specs(lists: list[Path], texts: list[str]) -> list[Spec]:
    specs = [spec for path in lists for spec in listing.read_specs(path)]
    for text in texts:
        try:
            specs.append(listing.spec_from_json(json.loads(text)))
        except ValueError as error:
            raise ValueError(f"--spec {text}: {error}") from None
    return specs


def _with_fused_gradients(specs: list[Spec]) -> list[Spec]:
    """Where a run on the CPU took two kernels for attention's three gradients, a GPU takes one, and one more for dq."""
    fused: list[Spec] = []
    for spec in specs:
        if isinstance(spec, AttentionBackward) and spec.gradients == "kv" and replace(spec, gradients="q") in specs:
            fused += [replace(spec, gradients="qkv"), QueryGradient(spec.dtype)]
    return [*specs, *fused]


def _families(specs: list[Spec], cards: list[Card], arch: str) -> list[Kernel]:
    kernels: list[Kernel] = []
    for spec in specs:
        try:
            kernels += [kernel for card in cards for kernel in records.family(spec, card, arch)]
        except (LookupError, ValueError) as error:
            raise ValueError(f"there is no kernel for {spec}: {error!r}") from None
    return list(dict.fromkeys(kernels))


def _carry_out(plan: Plan, specs: list[Spec], kernels: list[Kernel], jobs: int | None) -> None:
    folder = plan.store.folder
    folder.mkdir(parents=True, exist_ok=True)
    manifest.extend(folder, [], [])  # one that cannot be read is refused before the work, not after
    wanted = [kernel for kernel in kernels if plan.lacking(kernel)]
    failures = build_all(plan, wanted, jobs)
    done = [kernel for kernel in kernels if kernel not in failures]
    for path in {path for kernel in done for path in plan.store.stale(kernel)}:
        path.unlink(missing_ok=True)
    built = {kernel.spec for kernel in done}
    manifest.extend(folder, [spec for spec in specs if spec in built], done)
    verb = "built" if "module" in plan.products else "emitted"
    typer.echo(f"{folder}: {len(wanted) - len(failures)} kernels {verb}, {len(kernels) - len(wanted)} already current")
    if failures:
        raise BuildError("\n".join([f"{len(failures)} kernels failed", *dict.fromkeys(failures.values())]))


def build(
    out: Annotated[Path, Option(help="The directory, for TIR_KERNELS_PATH.", file_okay=False)] = Path("kernels"),
    arch: Annotated[str, Option(help=f"{', '.join(ARCHS)} or cpu.")] = "sm_80",
    card: Annotated[list[str] | None, Option(help=CARD_HELP, show_default="all of those named")] = None,
    operator: Annotated[list[str] | None, Option(help=f"Only this: {', '.join(Spec.by_operator)}.")] = None,
    dtype: Annotated[list[Dtype] | None, Option(help="Only this dtype.")] = None,
    head_dim: Annotated[list[int] | None, Option(help="Only this head dimension.", min=1, max=HEAD_DIMS[-1])] = None,
    lists: Annotated[
        list[Path] | None,
        Option("--list", help="Build what TIR_KERNELS_RECORD wrote, or a manifest's.", exists=True, dir_okay=False),
    ] = None,
    spec: Annotated[list[str] | None, Option(help="Build this row of such a list, given as JSON.")] = None,
    keep: Annotated[list[Keep] | None, Option(help="Also write this form of each kernel.")] = None,
    emit_only: Annotated[bool, Option("--emit-only", help="Stop at the source. Needs no nvcc.")] = False,
    link_only: Annotated[bool, Option("--link-only", help="Finish what --emit-only began. Needs no TVM.")] = False,
    jobs: Annotated[int | None, Option("--jobs", "-j", help="Processes.", min=1, show_default="one a core")] = None,
) -> None:
    """Build kernels into a directory, with no GPU. Without --list or --spec, the common ones. Options may repeat."""
    with plain_errors():
        named = [parse_card(text) for text in card or ()]
        cards = _cards(arch, named)
        only = Filter(operator or [], [each.value for each in dtype or ()], head_dim or [])
        if link_only and (emit_only or lists or spec):
            raise ValueError("--link-only takes its kernels from the manifest: drop --emit-only, --list and --spec")
        if link_only:
            specs, kernels = [], [kernel for kernel in manifest.current_kernels(out) if only.admits(kernel.spec)]
            if not kernels:
                raise ValueError(f"{out} holds no such kernels of this release: emit them again with --emit-only")
        else:
            if lists or spec:
                specs = _given_specs(lists or [], spec or [])
                specs = list(filter(only.admits, specs if arch == "cpu" else _with_fused_gradients(specs)))
            else:
                specs = only.common_specs(Target(cards[0], arch))
            if not specs:
                raise ValueError("no kernel matches: loosen the filters, or name kernels with --list or --spec")
            kernels = _families(specs, cards, arch)
        products = frozenset({"cuda" if emit_only else "module", *(each.value for each in keep or ())})
        _carry_out(Plan(Store(out), products, tuple(each.capability for each in named)), specs, kernels, jobs)
