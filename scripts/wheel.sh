#!/usr/bin/env bash
# Builds the source package and a manylinux_2_28 wheel in dist/, and tries the wheel with no g++.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
machine=$(uname -m)

"${PYTHON:-python3}" -m venv "$work/tools"
export PATH="$work/tools/bin:$PATH"
pip install -q build auditwheel abi3audit patchelf ziglang

# zig links against an old glibc on any machine, and links its C++ library in.
printf '#!/bin/sh\nexec "%s" -m ziglang c++ -target %s-linux-gnu.2.28 -flto "$@"\n' \
  "$work/tools/bin/python" "$machine" >"$work/c++"
chmod +x "$work/c++"
CXX="$work/c++" python -m build -C cmake.define.CMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF \
  -o "$work/built" "$root" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
auditwheel repair --only-plat --plat "manylinux_2_28_$machine" -w "$work/dist" "$work"/built/*.whl
abi3audit --strict "$work"/dist/*.whl
cp "$work"/built/*.tar.gz "$work/dist"

python -m venv "$work/user"
"$work/user/bin/pip" install -q "$(echo "$work"/dist/*.whl)[ziglang]"
awk '/^```python/ { shown = 1; next } /^```/ && shown { exit } shown' "$root/README.md" >"$work/first.py"
(cd "$work" && env -i PATH="$work/user/bin" HOME="$work" python first.py)

mkdir -p "$root/dist"
rm -f "$root"/dist/opsmith-*
cp "$work"/dist/* "$root/dist"
