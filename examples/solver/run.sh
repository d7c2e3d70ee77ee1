#!/usr/bin/env bash
# A solver from NumPy to a C program, in the folder given, or else in this one's `out`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-$here/out}" && cd "${1:-$here/out}"

python "$here/solver.py"
opsmith build "$here/solver.py" --name poisson --target native -o dist
cc "$here/main.c" -Idist dist/libpoisson.a -lm -lpthread -o main
./main
