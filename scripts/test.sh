#!/usr/bin/env bash
# Sets up .venv if need be and runs the tests, on the GPU too where there is one. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

exec python -m pytest --numprocesses=auto --maxprocesses=8 "$@"
