"""The list of kernels: a versioned JSON file of specs, which outlives any change of configs or of the compiler.

    {"version": 1, "specs": [{"operator": "gemm", "dtype": "float16", "addend": "bias"}]}

People edit these files, and a spec's text goes on into file names and generated code, so every value is checked here.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

from filelock import FileLock

from tir_kernels.compiler.store import replace_file
from tir_kernels.specs import Config, Spec
from tir_kernels.specs.attention import HEAD_DIMS
from tir_kernels.specs.products import BITS, GROUP_SIZES

VERSION = 1
FLOATS = ("float16", "bfloat16", "float32")
CHOICES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("dtype", "scale_dtype", "part_dtype"), FLOATS),
    **dict.fromkeys(("a_dtype", "b_dtype"), (*FLOATS, None)),
    **dict.fromkeys(("a_alignment", "b_alignment"), (2, 4, 8, 16)),
    **dict.fromkeys(("head_dim", "value_dim"), HEAD_DIMS),
    "layout": ("dense", "varlen", "cache", "paged"),
    "mask": ("bool", *FLOATS, None),
    "gradients": ("q", "k", "v", "kv", "qkv", "mask"),
    "addend": ("bias", "source", None),
    "bits": BITS,
    "group_size": GROUP_SIZES,
}
KINDS = {bool: "true or false", int: "a whole number", str: "a word", type(None): "null"}

Record = TypeVar("Record", bound=Spec | Config)


def _check(name: str, value: object, annotation: Any) -> None:
    kinds = get_args(annotation) or (annotation,)
    if type(value) not in kinds:
        accepted = " or ".join(KINDS[kind] for kind in kinds)
    elif isinstance(value, int) and not 0 <= value < 2**31:
        accepted = "from 0 to 2**31 - 1"
    elif name in CHOICES and value not in CHOICES[name]:
        accepted = f"one of {', '.join('null' if each is None else str(each) for each in CHOICES[name])}"
    elif isinstance(value, str) and not re.fullmatch(r"[a-z0-9_]+", value):
        accepted = "a word of lower-case letters, digits and underscores"
    else:
        return
    raise ValueError(f"{name} is {json.dumps(value)}, but must be {accepted}")


def record_from_json(kind: type[Record], values: dict[str, Any]) -> Record:
    names, annotations = [field.name for field in fields(kind)], get_type_hints(kind)
    for name, value in values.items():
        if name not in names:
            raise ValueError(f"{kind.__name__} has no field {name!r}; it has {', '.join(names)}")
        _check(name, value, annotations[name])
    if missing := [field.name for field in fields(kind) if field.default is MISSING and field.name not in values]:
        raise ValueError(f"{kind.__name__} needs {', '.join(missing)}")
    return kind(**values)


def spec_from_json(row: object) -> Spec:
    if not isinstance(row, dict):
        raise ValueError(f'a spec is an object with an "operator" and a "dtype", not {json.dumps(row)}')
    values = dict(row)
    operator = values.pop("operator", None)
    if operator not in list(Spec.by_operator):
        raise ValueError(f"operator is {json.dumps(operator)}, but must be one of {', '.join(Spec.by_operator)}")
    return record_from_json(Spec.by_operator[operator], values)


def spec_to_json(spec: Spec) -> dict[str, Any]:
    return {"operator": spec.operator, **spec.changed()}


def read_document(path: Path) -> dict[str, Any]:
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


def write_document(path: Path, specs: Iterable[Spec], **tables: list[dict[str, Any]]) -> None:
    """One row a line, sorted, so that the file is easy to edit and to compare."""
    parts = [f'"version": {VERSION}']
    for name, rows in {"specs": [spec_to_json(spec) for spec in specs], **tables}.items():
        lines = ",".join(f"\n    {line}" for line in sorted({json.dumps(row) for row in rows}))
        parts.append(f'"{name}": [{lines}\n  ]')
    replace_file(path, ("{\n  " + ",\n  ".join(parts) + "\n}\n").encode())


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
    with FileLock(f"{path}.lock"):
        specs, calls = (read_specs(path), read_calls(path)) if path.exists() and path.stat().st_size else ([], [])
        new = [(spec, sizes)] if sizes and (spec, sizes) not in calls else []
        if new or spec not in specs:
            write_document(path, [*specs, spec], calls=[call_to_json(*call) for call in calls + new])
