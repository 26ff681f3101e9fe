# scripts/pack.sh copies this file to DIR/setup.sh. Source it there, in the repository's root.
# It installs nothing outside DIR. Its arguments go to `tir-kernels build`, such as --card H100.
tir_kernels_setup() {
  local pack
  pack=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
  python3 -m pip install --quiet --no-index --no-deps --upgrade --target "$pack/site" "$pack"/wheels/*.whl || return
  export PYTHONPATH="$PWD:$pack/site${PYTHONPATH:+:$PYTHONPATH}"
  if [[ -f $pack/tvm.tar.xz && ! -f $pack/site/tvm.unpacked ]]; then
    tar -xf "$pack/tvm.tar.xz" -C "$pack/site" || return
    # As pip would have. Otherwise the first call compiles TVM's Python before its own kernel.
    python3 -m compileall -qq -j 0 "$pack/site/tvm"
    touch "$pack/site/tvm.unpacked"
  fi
  if [[ -d $pack/kernels ]]; then
    python3 -m tir_kernels build --link-only --out "$pack/kernels" "$@" || return
    export TIR_KERNELS_PATH="$pack/kernels"
  fi
}
tir_kernels_setup "$@"
