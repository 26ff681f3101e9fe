"""A checkpoint's folder: its JSON files, and its tensors one at a time. Nothing is unpickled and no code is run."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def folder_of(source: str | os.PathLike[str], revision: str | None) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds it and config.json")
    if not isinstance(source, str) or source.startswith((".", "~", "/")) or source.count("/") > 1:
        raise FileNotFoundError(f"{path} does not exist; give a checkpoint's folder, or a name on the hub")
    patterns = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": ["*/*"]}
    return Path(snapshot_download(source, revision=revision, **patterns))  # type: ignore[call-overload]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, json knows UTF-8, UTF-16 and their marks
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; it must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).is_file():
        places = read_json(folder / INDEX).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise ValueError(f"{folder / INDEX} has no weight_map")
        for name in places.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise ValueError(f"{folder / INDEX} lists {name!r}; it must list files in its own folder")
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder / name} is missing, though {INDEX} lists it")
        return [folder / name for name in sorted(set(places.values()))]
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if found := sorted(folder.glob("[!.]*.safetensors")):  # AutoGPTQ names its file for the scheme
        return found
    raise FileNotFoundError(f"{folder} has no .safetensors file. Pickles (.bin, .pt) are not read: they can run code")


class Tensors(Mapping[str, Tensor]):
    """Every file's header is checked at once. A tensor is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, tuple[Path, Any]] = {}
        for path in weight_files(folder):
            try:
                opened = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is cut off, or is not a safetensors file: {error}") from None
            for name in opened.keys():  # noqa: SIM118, as it is no dict
                if name in self.files:
                    raise ValueError(f"{name} is in both {self.files[name][0]} and {path}; keep one model a folder")
                self.files[name] = path, opened

    def __getitem__(self, name: str) -> Tensor:
        return self.files[name][1].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)
