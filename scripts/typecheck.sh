#!/usr/bin/env bash
# Strict mypy on the source. mypy names a package after its folder, so it is shown the checkout as `headrace`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
view=$root/.venv/typecheck
mkdir -p "$view/headrace"
for part in __init__.py __main__.py schemas parsers stages pipeline; do
  ln -sfn "$root/$part" "$view/headrace/$part"
done
cd "$view"
exec "$root/.venv/bin/mypy" --config-file "$root/pyproject.toml" -p "${1:-headrace}"
