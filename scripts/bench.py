#!/usr/bin/env python3
"""The same as `tir-kernels bench`."""

import typer

from tir_kernels.cli.bench import bench

if __name__ == "__main__":
    typer.run(bench)
