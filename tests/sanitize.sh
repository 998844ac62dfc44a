#!/bin/sh
# Builds dlbridge with AddressSanitizer and UBSan under build/sanitize, and runs the core's tests against it.
# Arguments go to pytest in place of the default selection. Needs GCC on Linux.
set -eu
cd "$(dirname "$0")/.."
PYTHON=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
ROOT=$PWD/build/sanitize
SANITIZE="-fsanitize=address,undefined -fno-sanitize-recover=all"

# A copy of the sources keeps the generated C apart from the in-place build's. Only that C is reused.
rm -rf "$ROOT/lib" "$ROOT/source/bridge" "$ROOT/source/kernels" "$ROOT/source/interop" "$ROOT/source/benchmarks"
mkdir -p "$ROOT/source"
tar -c --exclude='*.so' --exclude=__pycache__ setup.py pyproject.toml README.md bridge kernels interop benchmarks |
    tar -x -C "$ROOT/source"

# These flags have to follow setup.py's own, which CFLAGS would not.
printf '#!/bin/sh\nexec gcc "$@" -O0 -g1 -fno-wrapv %s\n' "$SANITIZE" >"$ROOT/cc"
chmod +x "$ROOT/cc"
(cd "$ROOT/source" && CC=$ROOT/cc LDSHARED="$ROOT/cc -shared" "$PYTHON" setup.py -q build --build-lib "$ROOT/lib")

# libstdc++ has to be loaded when ASan starts, or the first C++ exception in a framework aborts.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
# The frameworks leak at exit and mix their allocators; test_flat_memory.py is the check for our own leaks.
ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:allocator_may_return_null=1
export LD_PRELOAD ASAN_OPTIONS UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc PYTHONPATH="$ROOT/lib"

"$PYTHON" -c 'import sys, dlbridge; assert dlbridge.__file__.startswith(sys.argv[1]), dlbridge.__file__' "$ROOT"
# ASan holds freed blocks back, so memory is not flat under it. Its reports go to the real stderr.
[ $# -gt 0 ] || set -- tests/exchange --ignore tests/exchange/test_flat_memory.py
exec "$PYTHON" -m pytest -q --capture=sys "$@"
