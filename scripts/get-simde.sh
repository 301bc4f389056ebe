#!/usr/bin/env bash
# The tests build the kernels of other CPUs with SIMDe's portable intrinsics. $1 is the folder to put its headers in.
set -euo pipefail
include=$1
for folder in "$include" /usr/include /usr/local/include /opt/homebrew/include; do
  [ -d "$folder/simde" ] && exit 0
done

unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
if command -v apt-get >/dev/null && "$(dirname "$0")/unpack-deb.sh" libsimde-dev "$unpacked"; then
  mkdir -p "$include"
  mv "$unpacked/usr/include/simde" "$include"
else
  echo "SIMDe's headers were not found, so the kernels for other CPUs are skipped. Install simde to test them." >&2
fi
