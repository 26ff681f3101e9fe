#!/usr/bin/env python3
"""The same as `tir-kernels bench`."""

import sys

from tir_kernels.cli import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
