#!/usr/bin/env bash
# Tests the wheel in dist/ with the oldest and the newest of all that we declare. It needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
wheel=$(echo dist/opsmith-*.whl)
everywhere=(tests/*/test_{functions,numpy_protocol,compile_operations,sort,released}.py)

# Takes a name, and then packages of conda-forge.
enter() {
  prefix=$work/$1
  shift
  micromamba create -y -p "$prefix" -c conda-forge pip pytest pytest-xdist pandas xarray scipy "$@" >/dev/null
  "$prefix/bin/python" -m pip install -q "$wheel"
  CXX=$prefix/bin/g++
  export CXX OPSMITH_CACHE_DIR=$prefix/kernels
  "$prefix/bin/opsmith" doctor
}

tests() { "$prefix/bin/python" -m pytest -n auto -q -p no:cacheprovider "$@"; }

# conda-forge lacks PyTorch 2.11, our oldest. The one before it serves all but `--torch`.
enter oldest python=3.11 numpy=2.1 ml_dtypes=0.5.0 pyyaml=6.0 typer=0.15 pyelftools=0.32 \
  gxx=11 pytorch-cpu=2.10 jax=0.9 "jaxlib=*=cpu*" sysroot_linux-64=2.17
tests "${everywhere[@]}" tests/*/test_{torch,jax}.py -k "not inductor and not training_example and not building_for_torch"

# A library that this machine's own compiler builds must run on glibc 2.17.
printf 'opsmith::swiglu\nopsmith::dense\n' >"$work/names"
CXX=g++ "$prefix/bin/opsmith" build tests/built_api.py --select "$work/names" --name t -o "$work/dist"
old=$prefix/x86_64-conda-linux-gnu/sysroot/lib64
"$prefix/bin/gcc" tests/built_api.c -I"$work/dist" -L"$work/dist" -lt -lm -o "$work/a.out"
"$old/ld-2.17.so" --library-path "$old:$work/dist" "$work/a.out"

enter newest "python>=3.14" numpy gxx
tests "${everywhere[@]}"
