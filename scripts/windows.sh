#!/usr/bin/env bash
# Tests Windows under Wine: built libraries from C, and then opsmith itself, which Windows' own
# CPython builds and installs. Takes a virtual environment with the test extra, and then any
# arguments for pytest in place of the usual tests.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$(realpath "$1")
shift
own=$venv/windows
export WINE=${WINE:-/usr/lib/wine/wine64}
for program in "$WINE" x86_64-w64-mingw32-gcc micromamba; do
  command -v "$program" >/dev/null && continue
  echo "This needs micromamba, and Debian's wine64 and gcc-mingw-w64-x86-64-win32." >&2
  exit 1
done
export WINEPREFIX=$own/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml=;ucrtbase=n,b"
export LC_ALL=C.UTF-8
LINUX_ZIG=$("$venv/bin/python" -c 'import ziglang; print(ziglang.__path__[0])')/zig
export LINUX_ZIG

packages=$own/python/Lib/site-packages
if [ ! -e "$own/ready" ]; then
  rm -rf "$own"
  # Later versions of Python and of typer call functions that Wine 8 lacks.
  micromamba create -qy -p "$own/python" --platform win-64 -c conda-forge python=3.11 >/dev/null
  listed='import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")'
  "$venv/bin/pip" install -q --platform win_amd64 --python-version 3.11 --only-binary=:all: \
    --no-warn-conflicts --target "$packages" -r <("$venv/bin/python" -c "$listed" | grep -v ziglang) \
    pip scikit-build-core cmake ninja pytest colorama onnx 'typer<0.20'
  mkdir "$packages/ziglang"
  cp "${LINUX_ZIG%/*}"/*.py "$packages/ziglang"
  x86_64-w64-mingw32-gcc -municode tests/systems/zig_for_wine.c -o "$packages/ziglang/zig.exe"
  "$WINE" winecfg -v win10 >/dev/null 2>&1
  touch "$own/ready"
fi
export WINEPATH="Z:$own/python;Z:$own/python/Library/bin;Z:$packages/bin"
# Python takes Wine's handle for a file or a terminal as invalid, and so it gets pipes.
python() { true | "$WINE" "$own/python/python.exe" "$@" 2>&1 | cat; }

[ $# = 0 ] && "$venv/bin/python" -m pytest -q tests/systems/cross_builds.py -k windows
python -m pip install -q --no-index --no-deps --no-build-isolation --force-reinstall \
  --no-warn-script-location -Cbuild-dir="Z:$own/build" .
python -m opsmith doctor
python -m pytest -q -p no:cacheprovider "${@:-@tests/systems/portable.txt}"
