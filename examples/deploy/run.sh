#!/usr/bin/env bash
# From a script to a C program, in the folder given, or else in this one's `out`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-$here/out}" && cd "${1:-$here/out}"

opsmith trace -o model.yaml "$here/model.py"
opsmith build "$here/model.py" --select model.yaml --name mylib -o dist
cc "$here/main.c" -Idist dist/libmylib.a -lm -lpthread -o main
./main
