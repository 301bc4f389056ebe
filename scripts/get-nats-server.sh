#!/usr/bin/env bash
# Makes sure that Headrace can find a nats-server. $1 is the folder to put one in if there is none.
set -euo pipefail
bin=$1
if [ -x "$bin/nats-server" ] || command -v nats-server >/dev/null || [ -x /usr/sbin/nats-server ]; then
  exit 0
fi

give_up() {
  echo "No nats-server was found. Install it (https://docs.nats.io) and put it on PATH." >&2
  exit 1
}

if command -v apt-get >/dev/null; then
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  "$(dirname "$0")/unpack-deb.sh" nats-server "$unpacked" || give_up
  install -m 755 "$(find "$unpacked" -type f -path '*bin/nats-server')" "$bin/nats-server"
elif command -v brew >/dev/null; then
  brew install nats-server
else
  give_up
fi
