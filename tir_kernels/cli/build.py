"""`tir-kernels build`."""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tir_kernels.cli.options import CARD_HELP, Dtype, Imports, import_kernels, parse_card, plain_errors
from tir_kernels.compiler import listing, manifest
from tir_kernels.compiler.batch import Outputs, build_all
from tir_kernels.compiler.link import ARCHS, runs_on
from tir_kernels.compiler.store import Store
from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.kinds import KINDS, kind_of
from tir_kernels.runtime import records
from tir_kernels.specs import CARDS, CPU, Card, Kernel, Spec
from tir_kernels.specs.attention import HEAD_DIMS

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
            listing.check_operator("--operator", operator)

    @property
    def buckets(self) -> list[int]:
        """The head dimensions whose kernels those run on."""
        return [min(bucket for bucket in HEAD_DIMS if bucket >= dim) for dim in self.head_dims]

    def admits(self, spec: Spec) -> bool:
        wanted: dict[str, list] = {"operator": self.operators, "dtype": self.dtypes, "head_dim": self.buckets}
        return all(getattr(spec, name) in values for name, values in wanted.items() if values and hasattr(spec, name))

    def common_specs(self, imported: list[str], arch: str) -> list[Spec]:
        names = self.operators or imported or [name for name, kind in KINDS.items() if kind.built_by_default]
        kinds = [KINDS[name] for name in names]
        dtypes, head_dims = self.dtypes or COMMON_DTYPES, self.buckets or COMMON_HEAD_DIMS
        return [spec for kind in kinds for dtype in dtypes for spec in kind.common(dtype, head_dims, arch)]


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
    hardware = {(card.capability, card.multiprocessors) for card in named}
    return [*named, *(card for card in records.cards() if (card.capability, card.multiprocessors) in hardware)]


def _given_specs(lists: list[Path], texts: list[str]) -> list[Spec]:
    specs = [spec for path in lists for spec in listing.read_specs(path)]
    for text in texts:
        try:
            specs.append(listing.spec_from_json(json.loads(text)))
        except ValueError as error:
            raise ValueError(f"--spec {text}: {error}") from None
    return specs


def _with_successors(specs: list[Spec]) -> list[Spec]:
    return list(dict.fromkeys([*specs, *(other for spec in specs for other in kind_of(spec).successors(spec, specs))]))


def _for_a_gpu(specs: list[Spec]) -> list[Spec]:
    """The list may come from a run on the CPU, so this adds the specs that a GPU launches for the same calls."""
    return [*specs, *(other for spec in specs for other in kind_of(spec).on_gpu(spec, specs))]


def _kernels(specs: list[Spec], cards: list[Card], arch: str) -> list[Kernel]:
    every = (kernel for spec in specs for card in cards for kernel in records.kernels_for(spec, card, arch))
    return list(dict.fromkeys(every))


def _carry_out(outputs: Outputs, specs: list[Spec], kernels: list[Kernel], jobs: int | None) -> None:
    folder = outputs.store.folder
    folder.mkdir(parents=True, exist_ok=True)
    manifest.extend(folder, [], [])  # one that cannot be read is refused before the work, not after
    wanted = [kernel for kernel in kernels if outputs.lacking(kernel)]
    failures = build_all(outputs, wanted, jobs)
    done = [kernel for kernel in kernels if kernel not in failures]
    for path in {path for kernel in done for path in outputs.store.stale(kernel)}:
        path.unlink(missing_ok=True)
    built = {kernel.spec for kernel in done}
    manifest.extend(folder, [spec for spec in specs if spec in built], done)
    verb = "built" if "module" in outputs.artifacts else "emitted"
    typer.echo(f"{folder}: {len(wanted) - len(failures)} kernels {verb}, {len(kernels) - len(wanted)} already current")
    if failures:
        raise BuildError("\n".join([f"{len(failures)} kernels failed", *dict.fromkeys(failures.values())]))


def build(
    out: Annotated[Path, Option(help="The directory, for TIR_KERNELS_PATH.", file_okay=False)] = Path("kernels"),
    arch: Annotated[str, Option(help=f"{', '.join(ARCHS)} or cpu.")] = "sm_80",
    card: Annotated[list[str] | None, Option(help=CARD_HELP, show_default="all of those named")] = None,
    operator: Annotated[list[str] | None, Option(help=f"Only this: {', '.join(KINDS)}.")] = None,
    dtype: Annotated[list[Dtype] | None, Option(help="Only this dtype.")] = None,
    head_dim: Annotated[list[int] | None, Option(help="Only this head dimension.", min=1, max=HEAD_DIMS[-1])] = None,
    lists: Annotated[
        list[Path] | None,
        Option("--list", help="Build what TIR_KERNELS_RECORD wrote, or a manifest's.", exists=True, dir_okay=False),
    ] = None,
    spec: Annotated[list[str] | None, Option(help="Build this row of such a list, given as JSON.")] = None,
    imports: Imports = None,
    keep: Annotated[list[Keep] | None, Option(help="Also write this form of each kernel.")] = None,
    emit_only: Annotated[bool, Option("--emit-only", help="Stop at the source. Needs no CUDA compiler.")] = False,
    link_only: Annotated[bool, Option("--link-only", help="Finish what --emit-only began. Needs no TVM.")] = False,
    jobs: Annotated[int | None, Option("--jobs", "-j", help="Processes.", min=1, show_default="one a core")] = None,
) -> None:
    """Build kernels into a directory, with no GPU. Without --list or --spec, the common ones.

    With --import, those of the files. Options may repeat.
    """
    with plain_errors():
        imported = import_kernels(imports)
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
                specs = _with_successors(_given_specs(lists or [], spec or []))
                specs = list(filter(only.admits, specs if arch == "cpu" else _for_a_gpu(specs)))
            else:
                specs = only.common_specs(imported, arch)
            if not specs:
                raise ValueError("no kernel matches: loosen the filters, or name kernels with --list or --spec")
            kernels = _kernels(specs, cards, arch)
        artifacts = frozenset({"cuda" if emit_only else "module", *(each.value for each in keep or ())})
        _carry_out(Outputs(Store(out), artifacts, tuple(each.capability for each in named)), specs, kernels, jobs)
