#!/usr/bin/env bash
# Runs tests on a copy of the package whose core is built with sanitizers.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# An editable install would find its own core first, so Python starts without its hooks.
packages=$("$python" -c "import sysconfig; print(sysconfig.get_path('platlib'))")
headers=$("$python" -c "import sysconfig; print(sysconfig.get_path('include'))")
cp -r src/opsmith "$work"
export EVERY=1

# Takes a compiler, its sanitizers, the library that serves them, and then pytest's arguments.
check() {
  local compiler=$1 sanitizers=$2 runtime=$3
  shift 3
  # clang++'s check of function types needs a mark that no kernel has.
  local own=()
  [[ $compiler == clang++ ]] && own=(-fno-sanitize=function)
  "$compiler" -std=c++17 -O1 -g -fPIC -shared -w -Wno-psabi -ffp-contract=off -fno-exceptions -DOPSMITH_RUNTIME \
    -fsanitize="$sanitizers" -fno-sanitize=vptr -fno-sanitize-recover=all "${own[@]}" \
    $(printf -- '-I%s ' src/opsmith/native/*/) -I"$headers" -I"$packages/numpy/_core/include" \
    src/opsmith/native/extension/*.cpp -o "$work/opsmith/_core.abi3.so"
  # The thread sanitizer cannot start under the widest address randomisation of recent kernels.
  setarch -R env LD_PRELOAD="$("$compiler" -print-file-name="$runtime") libstdc++.so.6 ${kernels:+libubsan.so.1}" \
    CXX="env -u LD_PRELOAD ${kernels:-$compiler}" PYTHONPATH="$work:$packages" PYTHONMALLOC=malloc \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1 \
    "$python" -S -m pytest -q --capture=sys -p no:cacheprovider "$@"
}

drivers=(tests/*/test_{compile_drivers,reduction_order,convolution,sort,updates,jit_random,jit_calls}.py)
check g++ address,undefined libasan.so "${drivers[@]}" \
  tests/*/test_{layouts,memory_orders,encoded,variants,numpy_protocol,attention,compile_operations,compile_types}.py

# The code for state and small weights is in built libraries, so here their objects are checked too.
# What their link then lacks is preloaded.
cat >"$work/checked" <<'END'
[[ " $* " == *" -c "* ]] && set -- "$@" -fsanitize=address,undefined -fno-sanitize-recover=all
exec g++ "${@/-Wl,--no-undefined/-w}"
END
kernels="bash $work/checked" check g++ address,undefined libasan.so \
  tests/*/test_{state,small_weights,language}.py -k "not (other_instructions or the_example)"
check clang++ address,undefined "libclang_rt.asan-$(uname -m).so" "${drivers[@]}"
check g++ thread libtsan.so tests/*/test_{compile_drivers,runtime}.py -k "avx2 or neon or at_once"
