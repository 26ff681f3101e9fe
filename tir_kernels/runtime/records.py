"""Tuning records: for a card, a spec and a bucket of sizes, the config that takes the place of the heuristic's.

A record changes only the config. The heuristic still decides which spec runs (`Kind.detour`), and whether a Hopper
card takes the sm_80 kernel.
"""

import json
import warnings
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tir_kernels import kinds
from tir_kernels.compiler import listing
from tir_kernels.compiler.store import PACKAGE
from tir_kernels.runtime import settings
from tir_kernels.specs import CPU, Card, Kernel, Spec

VERSION = 1
SHIPPED = PACKAGE / "schedules" / "tuned"
KEY = ("card", "arch", "spec", "bucket")

Sizes = tuple[int, ...]
Row = dict[str, Any]


def bucket(sizes: Sizes) -> Sizes:
    """Each size, rounded up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    steps = (1 << max((size - 1).bit_length() - 2, 0) for size in sizes)
    return tuple(size + -size % step for size, step in zip(sizes, steps, strict=True))


@dataclass(frozen=True)
class Record:
    card: Card
    kernel: Kernel
    bucket: Sizes
    origin: str = field(default="", compare=False)

    def to_json(self) -> Row:
        return {
            "card": list(astuple(self.card)),
            "arch": self.kernel.arch,
            "spec": listing.spec_to_json(self.kernel.spec),
            "bucket": list(self.bucket),
            "config": self.kernel.config.changed(),
        }


def read_document(path: Path) -> listing.Document:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"version": VERSION, "records": []}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > VERSION:
        raise ValueError(f"{path} has version {version}, and this release reads up to {VERSION}: upgrade tir-kernels")
    if version != VERSION or not isinstance(document.get("records"), list):
        raise ValueError(f'{path} is not a table of records, which reads {{"version": {VERSION}, "records": [...]}}')
    return document


def update(path: Path, dropped: Iterable[Record], added: Iterable[Row]) -> None:
    """Drops the rows with those records' keys. All else in the file stays as it is, understood or not."""
    keys = [[record.to_json()[name] for name in KEY] for record in dropped]
    path.parent.mkdir(parents=True, exist_ok=True)
    with listing.locked(path):
        document = read_document(path)
        kept = [row for row in document["records"] if not (isinstance(row, dict) and list(map(row.get, KEY)) in keys)]
        listing.write_document(path, document | {"records": listing.with_rows(kept, added)})
    forget()


def _is_of_another_program(row: Any) -> bool:
    """Whether it is about a user's kernel that this program has not defined, or not yet."""
    match row:
        case {"spec": {"operator": str(operator)}}:
            return operator not in kinds.KINDS
    return False


def _parse(row: Any, origin: str) -> Record:
    match row:
        case {"card": [str(), int(), int()], "arch": str(arch), "spec": _, "bucket": list(sizes), "config": dict()}:
            card, spec = Card(*row["card"]), listing.spec_from_json(row["spec"])
        case _:
            raise ValueError(f"a record has a {', '.join(KEY)} and config, in the forms that `tune` writes")
    if not all(type(size) is int for size in sizes) or bucket(tuple(sizes)) != tuple(sizes):
        raise ValueError(f"{json.dumps(sizes)} is not a bucket")
    config: Any = listing.record_from_json(spec.config_type, row["config"])
    usual = [each for each in kinds.kernels_for(spec, card, arch) if each.spec == spec]
    # A split kernel needs a second one to join its parts, and TMA needs aligned operands. Only where the heuristic
    # has such a config itself is the spec known to allow it.
    for flag in ("split", "specialized"):
        if getattr(config, flag) and not any(getattr(each.config, flag) for each in usual):
            raise ValueError(f"no kernel of {spec} for {arch} is {flag}")
    if card != CPU and hasattr(config, "shared_bytes") and config.shared_bytes(spec) > card.shared_bytes:
        raise ValueError(f"{config} does not fit the shared memory of {card.name}")
    spaces = ((kinds.space_of(each), each) for each in usual)
    if not any(config == each.config or (space and space.holds(config, each)) for space, each in spaces):
        raise ValueError(f"{config} is outside the search space, where a schedule may be wrong")
    return Record(card, Kernel(spec, config, arch), tuple(sizes), origin)


def read(path: Path) -> list[Record]:
    """What no longer applies is skipped with a warning."""
    found = []
    try:
        rows = read_document(path)["records"]
    except (OSError, ValueError) as error:
        warnings.warn(f"no tuning record of this file is used: {error}", stacklevel=2)
        return []
    for number, row in enumerate(rows, 1):
        if _is_of_another_program(row):
            continue
        try:
            found.append(_parse(row, f"record {number} of {path}"))
        except (ArithmeticError, LookupError, ValueError) as error:
            warnings.warn(f"record {number} of {path} no longer applies and is skipped: {error}", stacklevel=2)
    return found


def files() -> list[Path]:
    return [settings.tuned_file(), *sorted(SHIPPED.glob("*.json"))]


Table = dict[tuple[Card, str, Spec], dict[Sizes, Record]]


@lru_cache(maxsize=1)
def _table_for(known: tuple[kinds.Kind, ...]) -> Table:
    table: Table = {}
    for record in (record for path in files() for record in read(path)):
        table.setdefault((record.card, record.kernel.arch, record.kernel.spec), {}).setdefault(record.bucket, record)
    return table


def _table() -> Table:
    """The files are read once, and again after a program has defined a kernel of its own."""
    return _table_for(tuple(kinds.KINDS.values()))


def forget() -> None:
    _table_for.cache_clear()


def cards() -> list[Card]:
    return list(dict.fromkeys(card for card, _, _ in _table()))


def replacing(kernel: Kernel, card: Card) -> dict[Sizes, Record]:
    """The records that can take the place of this kernel of the heuristic's, by bucket."""
    return _table().get((card, kernel.arch, kernel.spec), {})


def find(kernel: Kernel, sizes: Sizes, card: Card) -> Record | None:
    return replacing(kernel, card).get(bucket(sizes))


def choose(spec: Spec, sizes: Sizes, card: Card, arch: str) -> Kernel:
    kernel = kinds.choose(spec, sizes, card, arch)
    return record.kernel if (record := find(kernel, sizes, card)) else kernel


def kernels_for(spec: Spec, card: Card, arch: str) -> list[Kernel]:
    """Every kernel that a call with this spec can take, recorded ones included."""
    usual = kinds.kernels_for(spec, card, arch)
    recorded = (record.kernel for kernel in usual for record in replacing(kernel, card).values())
    return list(dict.fromkeys([*usual, *recorded]))


def withdraw(kernels: list[Kernel], card: Card, reason: str) -> None:
    """Stops using the records of kernels that are missing and cannot be built, until `forget`."""
    for kernel in kernels:
        buckets = replacing(kernel, card)
        for record in [each for each in buckets.values() if each.kernel == kernel]:
            del buckets[record.bucket]
            warnings.warn(f"{record.origin} is skipped: {reason}", stacklevel=2)
