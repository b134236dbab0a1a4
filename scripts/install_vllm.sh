#!/bin/sh
# install_vllm.sh FOLDER: makes the environment of `make test-vllm` there, or reuses the one there.
# It holds the official vLLM wheel without its CUDA packages (3.4 GB), and the plugin.
set -eu

VLLM=0.36.0
TORCH=2.13.0
folder=$1

command -v ip >/dev/null || {
  echo "make test-vllm needs ip, from iproute2." >&2
  exit 2
}
install() { "$folder/bin/pip" install --quiet --quiet --no-warn-conflicts "$@"; }
version() { "$folder/bin/python" -c "import importlib.metadata as m; print(m.version('$1'))" 2>/dev/null; }

[ -x "$folder/bin/pip" ] || .venv/bin/python -m venv "$folder"
# The plugin goes in last, so an installation that was interrupted is taken up again.
if [ "$(version vllm)" != $VLLM ] || ! version draftloop-vllm >/dev/null; then
  echo "Installing vLLM $VLLM into $folder. This takes a few minutes, once." >&2
  install "torch==$TORCH+cpu" 2>/dev/null || {
    install uv
    "$folder/bin/uv" pip install --quiet --python "$folder/bin/python" --torch-backend cpu "torch==$TORCH"
  }
  install --no-deps "vllm==$VLLM" 'triton==3.9.*'
  # The wheel lists what every platform needs, and then, from torch on, what CUDA needs.
  "$folder/bin/python" - >"$folder/needs.txt" <<'PY'
from importlib.metadata import requires
from itertools import takewhile

print(*takewhile(lambda need: not need.startswith("torch=="), requires("vllm")), sep="\n")
PY
  install "torch==$TORCH" --requirement "$folder/needs.txt"
fi
install --no-deps --editable ./plugin

# The tests have no network, so their one real model is fetched now.
.venv/bin/python -c 'from draftloop.models.source import Source; Source("HuggingFaceTB/SmolLM2-135M-Instruct")'
