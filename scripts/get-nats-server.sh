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
  # Unpacked, not installed: that needs no root and starts no system service.
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  chmod 755 "$scratch"
  mkdir -p "$scratch/lists/partial" "$scratch/cache"
  private=(-qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache" -o "APT::Sandbox::User=$(id -un)")
  (
    cd "$scratch"
    apt-get "${private[@]}" update || true # One unreachable source must not stop us.
    apt-get "${private[@]}" download nats-server && dpkg-deb -x nats-server_*.deb unpacked
  ) || give_up
  install -m 755 "$(find "$scratch/unpacked" -type f -path '*bin/nats-server')" "$bin/nats-server"
elif command -v brew >/dev/null; then
  brew install nats-server
else
  give_up
fi
