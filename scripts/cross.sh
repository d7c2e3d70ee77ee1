#!/usr/bin/env bash
# For macOS, compiles and links the extension, kernels and built libraries; nothing here can run
# them. For aarch64 Linux, runs tests on that machine's own CPython under qemu. Takes a virtual
# environment with the test extra, and then any arguments for pytest in place of the usual tests.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$(realpath "$1")
shift
for program in qemu-aarch64 aarch64-linux-gnu-g++ micromamba; do
  command -v "$program" >/dev/null && continue
  echo "This needs micromamba, and Debian's qemu-user and g++-aarch64-linux-gnu." >&2
  exit 1
done
"$venv/bin/pip" install -q --target "$venv/cmake" 'cmake>=3.26' 2>/dev/null
listed='import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")'

# Installs a Python and opsmith's extension. Takes the machine as conda, pip and zig name it.
install() {
  own=$venv/$1
  packages=$own/python/lib/python3.12/site-packages
  if [ ! -e "$own/ready" ]; then
    rm -rf "$own"
    CONDA_OVERRIDE_OSX=14.0 micromamba create -qy -p "$own/python" --platform "$1" -c conda-forge \
      python=3.12 >/dev/null
    "$venv/bin/pip" install -q --platform "$2" --python-version 3.12 --only-binary=:all: \
      --no-warn-conflicts --upgrade --target "$packages" -r <("$venv/bin/python" -c "$listed") "${@:4}"
    touch "$own/ready"
  fi
  cmake=$venv/cmake/cmake/data/bin/cmake
  "$cmake" -B "$own/build" --log-level=ERROR -DPython_EXECUTABLE="$venv/bin/python" -DZIG_TARGET="$3" \
    -DHEADERS="$own/python/include/python3.12;$packages/numpy/_core/include"
  "$cmake" --build "$own/build"
  rm -rf "$packages/opsmith"
  cp -r src/opsmith "$packages"
  "$cmake" --install "$own/build" --prefix "$packages"
}

if [ $# = 0 ]; then
  install osx-arm64 macosx_14_0_arm64 aarch64-macos.12.0
  "$venv/bin/python" -m pytest -q tests/systems/cross_builds.py -k macos
fi

install linux-aarch64 manylinux_2_28_aarch64 aarch64-linux-gnu.2.28 pytest onnx
# This is `sys.executable` too, so that the tests can start other Pythons.
python=$own/python/bin/emulated
printf '#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "%s" "$@"\n' \
  "$own/python/bin/python3.12" >"$python"
chmod +x "$python"
export CXX=aarch64-linux-gnu-g++
"$python" -m opsmith doctor
"$python" -m pytest -q -p no:cacheprovider "${@:-@tests/systems/portable.txt}"
