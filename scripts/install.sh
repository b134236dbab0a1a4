#!/bin/sh
# Makes .venv, with draftloop and its development tools.
set -eu

TORCH=2.13.0
PYTHON=${PYTHON:-python3}

"$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
  echo "draftloop needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2
  exit 2
}
[ -x .venv/bin/pip ] || "$PYTHON" -m venv .venv
install() { .venv/bin/pip install --quiet --quiet "$@"; }

echo "Installing into .venv. This takes a few minutes, once." >&2
# On Linux, the default torch brings gigabytes of CUDA. Without a GPU, take the CPU build first:
# from the indexes that pip is set up with if they have it, or else through uv, which can find it.
if [ "$(uname -s)" = Linux ] && ! nvidia-smi --list-gpus >/dev/null 2>&1; then
  install "torch==$TORCH+cpu" 2>/dev/null || {
    install uv
    .venv/bin/uv pip install --quiet --python .venv/bin/python --torch-backend cpu "torch==$TORCH"
  }
fi
install --editable '.[dev]'
