"""`tir-kernels info`."""

import platform
import re
from collections.abc import Callable, Iterator
from enum import StrEnum
from functools import partial
from importlib import metadata
from typing import Annotated

import torch
import typer
from typer import Argument, Option

import tir_kernels as tk
from tir_kernels.cli.options import CARD_HELP, Dtype, parse_card, plain_errors
from tir_kernels.cli.tracing import trace, with_backward
from tir_kernels.compiler.store import compiler_digest
from tir_kernels.compiler.toolkit import BuildError, find_toolkit
from tir_kernels.runtime import Target, modules, settings, target_of
from tir_kernels.runtime.targets import arch_for
from tir_kernels.version import __version__


class Operator(StrEnum):
    linear = "linear"
    matmul = "matmul"
    attention = "attention"
    quantized_linear = "quantized_linear"


OPERANDS = {  # how many shapes each takes, and which
    Operator.linear: ((2, 3), "input, weight and perhaps bias, such as 16x4096 14336x4096"),
    Operator.matmul: ((2,), "input and other, such as 16x4096 4096x14336"),
    Operator.attention: ((1, 2, 3), "query and, where they differ, key and value, such as 4x32x1x128 4x8x4096x128"),
    Operator.quantized_linear: ((2, 3), "input, weight and perhaps bias, such as 1x4096 14336x4096"),
}


def _version(distribution: str) -> str:
    return next((each.version for each in metadata.distributions(name=distribution)), "not installed")


def _installation() -> Iterator[tuple[str, str]]:
    yield "tir-kernels", f"{__version__}, compiler {compiler_digest()}"
    yield "Python", platform.python_version()
    yield from ((name, _version(name)) for name in ("torch", "apache-tvm", "apache-tvm-ffi"))
    try:
        yield "nvcc", f"{find_toolkit().version}, {find_toolkit().nvcc}"
    except BuildError as error:
        yield "nvcc", str(error)
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} SMs"
    if not torch.cuda.is_available():
        yield "GPU", "none"
    for label, store in [*(("built", each) for each in settings.built_directories()), ("cache", settings.cache())]:
        paths = list(store.folder.glob("*.so"))
        stale = sum(compiler_digest() not in path.name for path in paths)
        size = sum(path.stat().st_size for path in paths) / 2**20
        yield label, f"{store.folder}: {len(paths)} modules, {stale} of them stale, {size:.1f} MiB"
    yield "on a miss", "compile" if settings.may_compile() else "fail (TIR_KERNELS_JIT=0)"


def _operands(operator: Operator, shapes: list[str], dtype: torch.dtype) -> list[torch.Tensor]:
    counts, wanted = OPERANDS[operator]
    if len(shapes) not in counts or not all(re.fullmatch(r"\d+(x\d+)*", shape) for shape in shapes):
        raise ValueError(f"{operator} takes the shapes of {wanted}; got {' '.join(shapes) or 'none'}")
    try:
        return [torch.empty(*map(int, shape.split("x")), dtype=dtype) for shape in shapes]  # pages stay untouched
    except RuntimeError:
        raise ValueError(f"tensors of shapes {' '.join(shapes)} do not fit in this machine's memory") from None


def _call(operator: Operator, tensors: list[torch.Tensor], bits: int, causal: bool) -> Callable[[], object]:
    if operator == Operator.attention:
        query, key, value = [*tensors, tensors[-1], tensors[-1]][:3]
        return partial(tk.attention, query, key, value, causal="bottom_right" if causal else None)
    if operator == Operator.quantized_linear:
        weight = tk.quantize(torch.zeros_like(tensors[1]), bits=bits)
        return partial(tk.quantized_linear, tensors[0], weight, *tensors[2:])
    return partial(getattr(tk, operator), *tensors)


def _target(card: str | None) -> Target:
    if card is None:
        return target_of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    return Target(parse_card(card), arch_for(parse_card(card)))


def info(
    operator: Annotated[Operator | None, Argument(help="Also show the kernels that this call would use.")] = None,
    shapes: Annotated[list[str] | None, Argument(help="Of its tensors, in order: 16x4096 14336x4096.")] = None,
    dtype: Annotated[Dtype, Option(help="Of the tensors.")] = Dtype.float16,
    card: Annotated[str | None, Option(help=CARD_HELP, show_default="the device present")] = None,
    causal: Annotated[bool, Option("--causal", help="For attention.")] = False,
    bits: Annotated[int, Option(help="For quantized_linear.")] = 4,
    backward: Annotated[bool, Option("--backward", help="Include the backward pass.")] = False,
) -> None:
    """Show versions, GPU, compiler and cache, and the kernels that a given call would use."""
    with plain_errors():
        for label, text in _installation():
            typer.echo(f"{label:16}{text}")
        if operator is None:
            return
        target = _target(card)
        tensors = [each.requires_grad_(backward) for each in _operands(operator, shapes or [], getattr(torch, dtype))]
        call = _call(operator, tensors, bits, causal)
        kernels = trace(partial(with_backward, call) if backward else call, target)
        typer.echo(f"\n{operator} on {target.card.name} launches{':' if kernels else ' nothing'}")
        for kernel in kernels:
            typer.echo(f"  {kernel}\n    {modules.find(kernel) or 'not built'}")
