# Sourced by the other scripts: goes to the repository's root, and activates .venv, which it makes if need be.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ ! -x .venv/bin/python ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "tir-kernels needs Python 3.11 or later, and $python is not: name one in PYTHON." >&2
    exit 1
  fi
  "$python" -m venv .venv
fi
export PATH="$PWD/.venv/bin:$PATH"

if ! command -v g++ >/dev/null; then
  echo "tir-kernels needs g++, which is not installed (on Debian and Ubuntu: apt-get install g++)." >&2
  exit 1
fi

# The copy is made last, so an install that was interrupted runs again, as does one whose dependencies have changed.
if ! cmp -s pyproject.toml .venv/installed.toml; then
  echo "Installing tir-kernels and its dependencies into .venv"
  # A PyTorch that is already there is kept. A CUDA build brings the compiler, and a CPU build needs it as an extra.
  python -m pip show --quiet torch 2>/dev/null || python -m pip install --quiet "${TORCH:-torch==2.13.0}"
  extras=$(python -W ignore -c 'import torch; print("dev" if torch.version.cuda else "dev,cuda13")')
  python -m pip install --quiet --editable ".[$extras]"
  cp pyproject.toml .venv/installed.toml
fi
