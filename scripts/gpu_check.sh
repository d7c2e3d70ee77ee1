#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark on a GPU. It downloads nothing, so $PYTHON must have
# opsmith's dependencies, torch, triton, cuda-pathfinder, NVRTC, SciPy, pytest and pytest-xdist.
# Its arguments are the benchmark's: with --emulated first, it needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
[[ ${1:-} == --emulated ]] ||
  "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r src/opsmith "$work"
rm -f "$work"/opsmith/_core.*.so
flags=(-std=c++17 -O2 -fPIC -w -Wno-psabi -ffp-contract=off -fvisibility=hidden -fno-exceptions
  -DOPSMITH_RUNTIME -DPy_LIMITED_API=0x030B0000 ${CXXFLAGS:-}
  -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
  -I"$("$python" -c 'import numpy; print(numpy.get_include())')"
  $(printf -- '-I%s ' src/opsmith/native/*/))
printf '%s\0' "$work"/opsmith/native/extension/*.cpp |
  xargs -0 -P "$(nproc)" -I{} "${CXX:-c++}" "${flags[@]}" -c {} -o {}.o
"${CXX:-c++}" -shared "$work"/opsmith/native/extension/*.o -o "$work/opsmith/_core.abi3.so" -lpthread -ldl

export PYTHONPATH="$work${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
status=0
# The first file has streams, graphs, errors and training, where hardware is least like the emulator.
EVERY=1 "$python" -m pytest -q --tb=short -n auto --maxprocesses 8 tests/backends/test_cuda{_calls,,_bodies,_jit}.py || status=$?
"$python" benchmarks/gpu.py "$@" || status=$?
exit $status
