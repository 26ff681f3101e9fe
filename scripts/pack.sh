#!/usr/bin/env bash
# Packs what a GPU machine with no package index needs, beside this repository, to run the tests and benchmarks.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: scripts/pack.sh DIR [--python 3.12] (--tvm | --record | --list FILE)...
  --python X.Y  that machine's Python, for the wheels (default 3.12)
  --tvm         pack TVM (57 MiB, some minutes, kept between runs): kernels then compile there on first use
  --record      emit here the kernels that the operator tests and the benchmarks ask for: TVM is then not needed there
  --list FILE   emit here the kernels of this list
There, in the repository: source DIR/setup.sh
END
  exit 2
}

[[ $# -ge 2 && $1 != -* ]] || usage
out=$(realpath -m -- "$1") version=3.12 tvm='' record='' lists=()
shift
while [[ $# -gt 0 ]]; do
  case $1 in
    --tvm) tvm=1 ;;
    --record) record=1 ;;
    --python) version=${2:?--python needs a version} && shift ;;
    --list) lists+=(--list "$(realpath -e -- "${2:?--list needs a file}")") && shift ;;
    *) usage ;;
  esac
  shift
done
[[ -n $tvm$record || ${#lists[@]} -gt 0 ]] || usage
source "$(dirname "$0")/environment.sh"
mkdir -p "$out"

# What an image with PyTorch, cloudpickle, pytest, typer and matplotlib still lacks, in the releases installed here.
mapfile -t wheels < <(python -m pip freeze | grep -iE '^(apache-tvm-ffi|platformdirs)==')
rm -f "$out"/wheels/*.whl
python -m pip download --quiet --no-deps --only-binary=:all: --python-version "$version" \
  --platform manylinux_2_28_x86_64 --dest "$out/wheels" "${wheels[@]}"

if [[ -n $tvm && ! -f $out/tvm.tar.xz ]]; then
  site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  (cd "$site" && tar -c --exclude=__pycache__ --exclude=tvm/{3rdparty,include,src,web} tvm apache_tvm-*.dist-info) |
    xz --x86 --lzma2=preset=9e,dict=192MiB >"$out/tvm.part"
  mv "$out/tvm.part" "$out/tvm.tar.xz"
fi

if [[ -n $record ]]; then
  export TIR_KERNELS_RECORD=$out/list.json
  scripts/test.sh tests/ops -k 'not cuda'
  python scripts/record_benchmarks.py
  unset TIR_KERNELS_RECORD
  lists+=(--list "$out/list.json")
fi
if [[ ${#lists[@]} -gt 0 ]]; then
  for arch in sm_80 sm_90a; do
    python -m tir_kernels build --arch "$arch" --emit-only --out "$out/kernels" "${lists[@]}"
  done
fi

cp scripts/unpack.sh "$out/setup.sh"
du -sh "$out"
