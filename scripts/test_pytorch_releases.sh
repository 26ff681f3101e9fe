#!/usr/bin/env bash
# Runs the operator tests on the oldest and the newest supported PyTorch, since the operators use private parts of it.
# Each gets an environment of some gigabytes in ENVIRONMENTS, which is kept. Arguments go to pytest in place of tests/ops.
set -euo pipefail
cd "$(dirname "$0")/.."

read -ra releases <<<"${RELEASES:-2.11.0 2.14.1}"
failed=()
for release in "${releases[@]}"; do
  environment=${ENVIRONMENTS:-build/pytorch}/$release
  python=$environment/bin/python
  if ! cmp -s pyproject.toml "$environment/installed.toml"; then
    "${PYTHON:-python3}" -m venv "$environment"
    "$python" -m pip install --quiet --no-compile "torch==$release"
    before=$("$python" -m pip freeze | grep -iE '^(torch|nvidia|cuda)')
    "$python" -m pip install --quiet --no-compile . hypothesis pytest
    if [[ $("$python" -m pip freeze | grep -iE '^(torch|nvidia|cuda)') != "$before" ]]; then
      echo "Installing tir-kernels changed PyTorch $release or its CUDA." >&2
      exit 1
    fi
    cp pyproject.toml "$environment/installed.toml"
  fi
  echo "PyTorch $release"
  "$python" -m pytest "${@:-tests/ops}" || failed+=("$release")
done

if [[ ${#failed[@]} -gt 0 ]]; then
  echo "Tests failed on PyTorch ${failed[*]}." >&2
  exit 1
fi
