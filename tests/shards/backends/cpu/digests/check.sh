#!/usr/bin/env bash
# Checks that every build of the kernels gives the bits of expected.txt, on any machine.
#
#   check.sh native    the builds that this processor runs
#   check.sh aarch64   NEON, emulated. Debian: apt-get install g++-aarch64-linux-gnu qemu-user
#
# cmake and ninja must be on the PATH. After a deliberate change to the arithmetic:
#   build/digests-native/digests avx2 > tests/shards/backends/cpu/digests/expected.txt
set -euo pipefail
here=$(dirname "$0")
target=${1:-}
build=$here/../../../../../build/digests-$target

case $target in
  native)
    options=()
    digests=("$build/digests")
    ;;
  aarch64)
    options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
      -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
    digests=(qemu-aarch64 "$build/digests")
    ;;
  *)
    echo "usage: $0 native|aarch64" >&2
    exit 2
    ;;
esac

SHARDLINE_STRICT_BUILD=1 cmake -S "$here" -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=Release "${options[@]}"
cmake --build "$build"
names=$("${digests[@]}")
for name in ${names:?this processor has no FMA, and so has results of its own}; do
  "${digests[@]}" "$name" | diff "$here/expected.txt" -
  echo "$target $name: the same bits"
done
