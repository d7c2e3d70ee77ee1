#!/usr/bin/env bash
# Builds a wheel from this repository's git URL, installs it, and uses it outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel -q --no-deps -w wheels "git+file://$root"
venv/bin/pip install -q wheels/opsmith-*abi3*.whl
cp "$root/examples/demo.py" .
export OPSMITH_CACHE_DIR="$work/cache"
venv/bin/opsmith doctor
venv/bin/python demo.py
