"""`tir-kernels check`. PyTorch is imported where it is used, so that `--help` is quick."""

from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console


class Dtype(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


def check(
    operators: Annotated[list[str] | None, typer.Argument(help="Such as matmul.", show_default="all")] = None,
    dtype: Annotated[Dtype, typer.Option(help="Of the inputs.")] = Dtype.float16,
    cpu: Annotated[bool, typer.Option("--cpu", help="Check the CPU kernels even if there is a GPU.")] = False,
) -> None:
    """Run each operator against a float64 reference on the device present. Exits with 1 if one is wrong."""
    import torch

    from tir_kernels.bench.checks import CHECKS, NO_FLOAT32, check_operator

    available = [name for name in CHECKS if dtype != Dtype.float32 or name not in NO_FLOAT32]
    if unknown := set(operators or ()) - set(available):
        raise typer.BadParameter(f"no {dtype} check of {', '.join(unknown)}; choose from {', '.join(available)}")
    device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"{dtype} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}.")
    console.print("The tolerance is twice the error of plain PyTorch in that dtype, plus an ulp.")
    failed = False
    for name in operators or available:
        try:
            errors = check_operator(name, device, getattr(torch, dtype))
            worst = max(errors, key=errors.__getitem__)
            passed, detail = errors[worst] <= 1, f"{errors[worst]:.2f} of the tolerance ({worst})"
        except Exception as failure:
            passed, detail = False, f"{type(failure).__name__}: {failure}"
        console.print(f"{name:30}{'ok' if passed else 'FAILED':8}{detail}", style=None if passed else "red")
        failed |= not passed
    if failed:
        raise typer.Exit(1)
