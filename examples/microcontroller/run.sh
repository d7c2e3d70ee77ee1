#!/usr/bin/env bash
# Builds a model for a Cortex-M4 and runs it under QEMU. It needs ziglang and qemu-system-arm.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cd "${1:-$(mktemp -d)}"

python "$here/export.py"
opsmith build tiny.pt2 --target cortex-m4 --precision int8 --calibrate pictures.npz \
  --name tiny -o dist
python -m ziglang cc -target thumb-freestanding-eabihf -mcpu=cortex_m4+vfp4d16sp -Os -I. -Idist \
  "$here/main.c" "$here/board.c" dist/libtiny.a -T "$here/board.ld" -Wl,--gc-sections -o tiny.elf
qemu-system-arm -M mps2-an386 -nographic -semihosting -kernel tiny.elf </dev/null 2>&1
