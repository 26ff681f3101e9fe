"""`tir-kernels info`."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from tir_kernels.cli.calls import BUILT_IN, FORMAT_HELP, parse_call
from tir_kernels.cli.options import CARD_HELP, Dtype, Imports, import_kernels, parse_target, plain_errors
from tir_kernels.cli.tracing import traced_on_meta
from tir_kernels.compiler import nvrtc
from tir_kernels.compiler.store import compiler_digest, is_stale
from tir_kernels.compiler.toolkit import BuildError, find_toolkit
from tir_kernels.runtime import modules, records, settings
from tir_kernels.version import __version__


def _version(distribution: str) -> str:
    return next((each.version for each in metadata.distributions(name=distribution)), "not installed")


def _installation() -> Iterator[tuple[str, str]]:
    yield "tir-kernels", f"{__version__}, compiler {compiler_digest()}"
    yield "Python", platform.python_version()
    yield from ((name, _version(name)) for name in ("torch", "apache-tvm", "apache-tvm-ffi"))
    try:
        yield "NVRTC", f"{'.'.join(map(str, nvrtc.version()))}, {find_toolkit().nvrtc}"
    except BuildError as error:
        yield "NVRTC", str(error)
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} SMs"
    if not torch.cuda.is_available():
        yield "GPU", "none"
    for label, store in [*(("built", each) for each in settings.built_directories()), ("cache", settings.cache())]:
        if not os.access(store.folder, os.R_OK | os.X_OK):
            yield label, f"{store.folder}: not there, or not readable"
            continue
        paths = list(store.folder.glob("*.so"))
        stale = sum(map(is_stale, paths))
        size = sum(path.stat().st_size for path in paths) / 2**20
        yield label, f"{store.folder}: {len(paths)} modules, {stale} of them stale, {size:.1f} MiB"
    for path in records.files():
        yield "tuned", f"{path}: {len(records.read(path))} records"
    yield "on a miss", "compile" if settings.may_compile() else "fail (TIR_KERNELS_JIT=0)"


def info(
    operator: Annotated[
        str | None, Argument(help=f"Also show the kernels of this call: {', '.join(BUILT_IN)}.")
    ] = None,
    shapes: Annotated[list[str] | None, Argument(help="Of its tensors, in order: 16x4096 14336x4096.")] = None,
    dtype: Annotated[Dtype, Option(help="Of the tensors.")] = Dtype.float16,
    card: Annotated[str | None, Option(help=CARD_HELP, show_default="the device present")] = None,
    causal: Annotated[bool, Option("--causal", help="For attention.")] = False,
    bits: Annotated[int, Option(help="For quantized_linear and quantized_moe.")] = 4,
    format: Annotated[str | None, Option(help=FORMAT_HELP)] = None,
    backward: Annotated[bool, Option("--backward", help="Include the backward pass.")] = False,
    imports: Imports = None,
) -> None:
    """Show versions, GPU, compiler and cache, and the kernels that a given call would use."""
    with plain_errors():
        import_kernels(imports)
        for label, text in _installation():
            typer.echo(f"{label:16}{text}")
        if operator is None:
            return
        target = parse_target(card)
        call = parse_call(operator, shapes or [], dtype, bits, backward, causal, format)
        launches = traced_on_meta(call, target).launches
        typer.echo(f"\n{operator} on {target.card.name} launches{':' if launches else ' nothing'}")
        for kernel, (_, sizes) in launches:
            typer.echo(f"  {kernel}\n    {modules.find(kernel) or 'not built'}")
            record = records.find(kernel, sizes, target.card)
            typer.echo(f"    chosen by {record.origin if record else 'the heuristic'}")
