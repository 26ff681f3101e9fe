#!/usr/bin/env python3
"""The same as `tir-kernels tune`."""

import sys

from tir_kernels.cli import main

if __name__ == "__main__":
    main(["tune", *sys.argv[1:]])
