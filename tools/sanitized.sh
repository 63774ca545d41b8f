#!/usr/bin/env bash
# Runs a command with pymask's tests switched to the AddressSanitizer and UBSan build.
set -euo pipefail
compiler=${CXX:-c++}
# Python is not instrumented, so the runtime must load first. It needs libstdc++ to catch throws.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1 \
  PYMASK_SANITIZED=1 exec "$@"
