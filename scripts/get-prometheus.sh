#!/usr/bin/env bash
# The tests check the alert rules and the board with the real Prometheus. $1 is the folder to put it in.
set -euo pipefail
bin=$1
if [ -x "$bin/promtool" ] || command -v promtool >/dev/null; then
  exit 0
fi

unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
if command -v apt-get >/dev/null && "$(dirname "$0")/unpack-deb.sh" prometheus "$unpacked"; then
  # Newer releases of Debian and Ubuntu have a package of its own for promtool.
  [ -x "$unpacked/usr/bin/promtool" ] || "$(dirname "$0")/unpack-deb.sh" promtool "$unpacked"
  install -m 755 "$unpacked"/usr/bin/{prometheus,promtool} "$bin"
else
  echo "Prometheus was not found, so the tests of the monitoring are skipped. Install it to run them." >&2
fi
