#!/usr/bin/env bash
# The console's tests need Chromium. It has too many libraries to unpack privately, so only root gets it installed.
set -euo pipefail
for name in chromium chromium-browser google-chrome; do
  command -v "$name" >/dev/null && exit 0
done

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get -qq update || true # One unreachable source must not stop us.
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends chromium fonts-liberation >/dev/null && exit 0
fi
echo "Chromium was not found, so the console's tests in a browser are skipped. Install it to run them." >&2
