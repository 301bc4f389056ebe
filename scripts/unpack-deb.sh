#!/usr/bin/env bash
# Unpacks the system package $1 into the folder $2. Unlike installing it, that needs no root and starts no service.
set -euo pipefail
package=$1 folder=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
mkdir -p "$scratch/lists/partial" "$scratch/cache"
private=(-qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache" -o "APT::Sandbox::User=$(id -un)")
cd "$scratch"
apt-get "${private[@]}" update || true # One unreachable source must not stop us.
apt-get "${private[@]}" download "$package"
dpkg-deb -x "$package"_*.deb "$folder"
