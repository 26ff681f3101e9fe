"""What the commands read and refuse alike."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from types import ModuleType
from typing import Annotated

import torch
import typer

from tir_kernels.compiler.toolkit import BuildError
from tir_kernels.kinds import KINDS
from tir_kernels.runtime import Target, target_of
from tir_kernels.runtime.targets import arch_for
from tir_kernels.specs import CARDS, Card

CARD_HELP = f"{', '.join(CARDS)}, or NAME:CAPABILITY:MULTIPROCESSORS such as 'RTX 4090:89:128'."


class Dtype(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


Imports = Annotated[
    list[Path] | None,
    typer.Option("--import", help="A Python file that defines kernels of your own.", exists=True, dir_okay=False),
]


def import_kernels(paths: list[Path] | None) -> list[str]:
    """Runs each file as an import would. Gives the names of the kernels that they define."""
    before = dict(KINDS)
    for path in paths or ():
        module = ModuleType(path.stem)
        module.__file__ = str(path.absolute())
        sys.path.append(str(path.absolute().parent))  # for the modules beside it
        sys.modules.setdefault(module.__name__, module)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except Exception as error:
            raise ValueError(f"{path} cannot be imported: {type(error).__name__}: {error}") from None
    return [name for name, kind in KINDS.items() if kind is not before.get(name)]


def parse_card(text: str) -> Card:
    if text.upper() in CARDS:
        return CARDS[text.upper()]
    if described := re.fullmatch(r"(.+):([1-9]\d+):([1-9]\d*)", text):
        return Card(described[1], int(described[2]), int(described[3]))
    raise ValueError(f"--card is {text!r}, but must be one of {CARD_HELP}")


def parse_target(card: str | None) -> Target:
    """With no card, the device present."""
    if card is None:
        return target_of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    return Target(parse_card(card), arch_for(parse_card(card)))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends in its message, unfolded so that a command in it can be copied, and with no traceback."""
    try:
        yield
    except (BuildError, NotImplementedError, OSError, TypeError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
