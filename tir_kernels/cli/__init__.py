"""The `tir-kernels` command."""

import typer

from tir_kernels.cli import bench, build, check, info, tune

app = typer.Typer(
    help="TensorIR kernels for PyTorch: GEMM, attention and quantized matmul.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (build.build, tune.tune, bench.bench, check.check, info.info):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    app(arguments, prog_name="tir-kernels")
