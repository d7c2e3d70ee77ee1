#!/usr/bin/env bash
# Runs tests on another Python, with the core that a virtual environment has already built: it is on
# the stable ABI. Takes that environment, the Python's version, and then pytest's arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$(realpath "$1") version=$2
shift 2
own=$venv/python-$version

if ! "$own/bin/python" -m pip --version >/dev/null 2>&1; then
  rm -rf "$own"
  if "python$version" --version >/dev/null 2>&1; then
    "python$version" -m venv "$own"
  elif command -v micromamba >/dev/null; then
    micromamba create -qy -p "$own" -c conda-forge "python=$version.*=*_cp${version/./}" pip >/dev/null
  else
    echo "Put python$version on the PATH, or micromamba to install it." >&2
    exit 1
  fi
fi
listed='import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")'
"$own/bin/python" -m pip install -q --no-compile --prefer-binary \
  pytest pytest-xdist scipy pandas xarray -r <("$own/bin/python" -c "$listed")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r src/opsmith "$work"
cp "$("$venv/bin/python" -c 'from opsmith import _core; print(_core.__file__)')" "$work/opsmith"
"$own/bin/python" --version
PYTHONPATH=$work "$own/bin/python" -m pytest -n auto --dist worksteal -q -p no:cacheprovider "$@"
