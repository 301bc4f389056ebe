#!/usr/bin/env bash
# Builds the virtual environment $2 with the Python $1, and installs the checkout in it.
set -euo pipefail
python=$1 venv=$2
cpu_torch=2.13.0

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "Headrace needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ..." >&2
  exit 1
fi
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
pip=("$venv/bin/python" -m pip --quiet --disable-pip-version-check)
# pip compiles to bytecode on one core, which is most of its time, so the last line does that on all of them.
install=("${pip[@]}" install --no-compile)

# On Linux the default torch brings gigabytes of CUDA libraries. Without a GPU, look for the CPU build: first where
# pip is already set up to look, then at PyTorch's own index. If neither has it, the default build works too.
if [ "$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && ! "${pip[@]}" show torch >/dev/null 2>&1; then
  echo "Installing torch's CPU build"
  "${install[@]}" --no-deps "torch==$cpu_torch+cpu" 2>/dev/null ||
    "${install[@]}" --no-deps --retries 1 --timeout 20 --index-url https://download.pytorch.org/whl/cpu \
      "torch==$cpu_torch" 2>/dev/null ||
    echo "The CPU build is out of reach, so the default build is used"
fi
echo "Installing Headrace and its dependencies"
"${install[@]}" --editable '.[server,otel,dev]'
# Some packages ship files for other versions of Python, which pip passes over too.
"$venv/bin/python" -W ignore -m compileall -qq -j 0 "$venv/lib" || true
