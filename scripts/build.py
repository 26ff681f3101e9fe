#!/usr/bin/env python3
"""The same as `tir-kernels build`."""

import sys

from tir_kernels.cli import main

if __name__ == "__main__":
    main(["build", *sys.argv[1:]])
