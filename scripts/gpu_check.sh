#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark on a GPU. It downloads nothing, so $PYTHON must have
# opsmith's dependencies, torch, triton, cuda-pathfinder, NVRTC, SciPy and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r src/opsmith "$work"
rm -f "$work"/opsmith/_core.*.so
"${CXX:-c++}" -std=c++17 -O2 -shared -fPIC -w -Wno-psabi -ffp-contract=off -fvisibility=hidden -fno-exceptions \
  -DOPSMITH_RUNTIME -DPy_LIMITED_API=0x030B0000 \
  -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
  -I"$("$python" -c 'import numpy; print(numpy.get_include())')" \
  -Isrc/opsmith/native/{kernel,runtime,library} \
  src/opsmith/native/extension/*.cpp -o "$work/opsmith/_core.abi3.so" -lpthread -ldl

export PYTHONPATH="$work${PYTHONPATH:+:$PYTHONPATH}"
status=0
"$python" -m pytest -q --tb=short tests/test_cuda{,_calls,_bodies}.py || status=$?
"$python" benchmarks/gpu.py || status=$?
exit $status
