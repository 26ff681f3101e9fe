#!/usr/bin/env bash
# Sets up .venv if need be and runs the tests, on the GPU too where there is one. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

# Kernels must compile with the oldest supported CUDA too. It gets a folder of its own, so as not to replace PyTorch's.
if [[ ! -d .venv/oldest-cuda/nvidia ]]; then
  python -m pip install --quiet --target .venv/oldest-cuda nvidia-cuda-{nvrtc,runtime}-cu12=='12.6.*'
fi

exec python -m pytest --numprocesses=auto --maxprocesses=8 "$@"
