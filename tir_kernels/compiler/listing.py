"""The list of kernels: a versioned JSON file of specs, which outlives any change of configs or of the compiler.

    {"version": 1, "specs": [{"operator": "gemm", "dtype": "float16", "addend": "bias"}]}

People edit these files, and a spec's text goes on into file names and generated code, so every value is checked here.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

from filelock import FileLock

from tir_kernels.compiler.store import WRITTEN_BY_ALL, replace_file
from tir_kernels.kinds import KINDS
from tir_kernels.specs import Config, Spec
from tir_kernels.specs.kernel import CHOICES, PARSE

VERSION = 1
TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "a word", type(None): "null"}

Record = TypeVar("Record", bound=Spec | Config)
Document = dict[str, Any]


def _check(name: str, value: object, annotation: Any, choices: Sequence[object] = ()) -> None:
    types = get_args(annotation) or (annotation,)
    if type(value) not in types:
        accepted = " or ".join(TYPE_NAMES[each] for each in types)
    elif isinstance(value, int) and not 0 <= value < 2**31:
        accepted = "from 0 to 2**31 - 1"
    elif choices and value not in choices:
        accepted = f"one of {', '.join('null' if each is None else str(each) for each in choices)}"
    elif isinstance(value, str) and not re.fullmatch(r"[a-z0-9_]+", value):
        accepted = "a word of lower-case letters, digits and underscores"
    else:
        return
    raise ValueError(f"{name} is {json.dumps(value)}, but must be {accepted}")


def record_from_json(record_type: type[Record], values: dict[str, Any]) -> Record:
    known, annotations = {field.name: field for field in fields(record_type)}, get_type_hints(record_type)
    for name, value in values.items():
        if name not in known:
            raise ValueError(f"{record_type.__name__} has no field {name!r}; it has {', '.join(known)}")
        if isinstance(value, str) and PARSE in known[name].metadata:
            known[name].metadata[PARSE](value)
        else:
            _check(name, value, annotations[name], known[name].metadata.get(CHOICES, ()))
    if missing := [name for name, field in known.items() if field.default is MISSING and name not in values]:
        raise ValueError(f"{record_type.__name__} needs {', '.join(missing)}")
    return record_type(**values)


def check_operator(label: str, operator: object) -> None:
    if operator not in list(KINDS):
        raise ValueError(
            f"{label} is {json.dumps(operator)}, but must be one of {', '.join(KINDS)}. "
            "For a kernel of your own, name the file that defines it with --import"
        )


def spec_from_json(row: object) -> Spec:
    if not isinstance(row, dict):
        raise ValueError(f'a spec is an object with an "operator" and a "dtype", not {json.dumps(row)}')
    values = dict(row)
    operator: Any = values.pop("operator", None)
    check_operator("operator", operator)
    spec = record_from_json(KINDS[operator].spec_type, values)
    spec.check()
    return spec


def spec_to_json(spec: Spec) -> dict[str, Any]:
    return {"operator": spec.operator, **spec.changed()}


def read_document(path: Path) -> Document:
    try:
        document = json.loads(path.read_bytes())  # given bytes, json knows UTF-8, UTF-16 and their marks
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError(f'{path} is not a list of kernels, which reads {{"version": {VERSION}, "specs": [...]}}')
    if type(document["version"]) is not int or document["version"] < 1:
        raise ValueError(f"{path}: version is {json.dumps(document['version'])}, but must be a whole number from 1")
    if document["version"] > VERSION:
        raise ValueError(
            f"{path} has version {document['version']}, and this release reads up to {VERSION}: upgrade tir-kernels"
        )
    if not isinstance(document.get("specs"), list):
        raise ValueError(f'{path} has no list named "specs"')
    return document


def read_specs(path: Path) -> list[Spec]:
    """From a list or from a manifest."""
    specs = []
    for number, row in enumerate(read_document(path)["specs"], 1):
        try:
            specs.append(spec_from_json(row))
        except ValueError as error:
            raise ValueError(f"{path}, spec {number}: {error}") from None
    return specs


def read_or_start(path: Path) -> Document:
    """An empty file, as `mktemp` leaves one, counts as an empty list."""
    return read_document(path) if path.exists() and path.stat().st_size else {"version": VERSION, "specs": []}


def locked(path: Path) -> FileLock:
    """Beside the file itself, so that all the links to it share one lock."""
    return FileLock(f"{path.resolve()}.lock", mode=WRITTEN_BY_ALL)


def write_document(path: Path, document: Document) -> None:
    """Tables have one row a line, so that the file is easy to edit and to compare.

    The file is the user's: a symbolic link to it stays a link.
    """

    def text(value: object) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[" + ",".join(f"\n    {json.dumps(row)}" for row in value) + "\n  ]"

    entries = ",".join(f"\n  {json.dumps(name)}: {text(value)}" for name, value in document.items())
    replace_file(path.resolve(), f"{{{entries}\n}}\n".encode())


def with_rows(table: object, rows: Iterable[object]) -> list[object]:
    """The table and those rows that it lacks, sorted. Its own rows stay as they are, understood or not."""
    kept = table if isinstance(table, list) else [table]
    new = {json.dumps(row): row for row in rows if row not in kept}
    return sorted([*kept, *new.values()], key=json.dumps)


def call_to_json(spec: Spec, sizes: tuple[int, ...]) -> dict[str, Any]:
    return {"spec": spec_to_json(spec), "sizes": list(sizes)}


def call_from_json(row: object) -> tuple[Spec, tuple[int, ...]]:
    match row:
        case {"spec": spec, "sizes": list(sizes)}:
            for size in sizes:
                _check("a size", size, int)
            return spec_from_json(spec), tuple(sizes)
    raise ValueError(f'a call is an object with a "spec" and a list of "sizes", not {json.dumps(row)}')


def read_calls(path: Path) -> list[tuple[Spec, tuple[int, ...]]]:
    """A list's optional table of the sizes at which its specs ran, for tuning."""
    rows, calls = read_document(path).get("calls", []), []
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        try:
            calls.append(call_from_json(row))
        except ValueError as error:
            raise ValueError(f"{path}, call {number}: {error}") from None
    return calls


def add_spec(path: Path, spec: Spec, sizes: tuple[int, ...] = ()) -> None:
    """Several processes may add to one list at once."""
    with locked(path):
        before = read_or_start(path)
        after = before | {"specs": with_rows(before["specs"], [spec_to_json(spec)])}
        if sizes:
            after["calls"] = with_rows(before.get("calls", []), [call_to_json(spec, sizes)])
        if after != before:
            write_document(path, after)
