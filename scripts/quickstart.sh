#!/usr/bin/env bash
# Sets up .venv if need be, builds the three kernels for sm_80, and calls them from PyTorch. Needs no GPU.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

exec python scripts/quickstart.py build/quickstart
