#!/bin/sh
# Installs the outside tools that `make test-clients` runs, in .venv.
set -eu

.venv/bin/python -m venv .venv/clients
packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
# They borrow torch from .venv, and keep their own versions of anything else.
packages .venv > "$(packages .venv/clients)/draftloop.pth"
.venv/clients/bin/pip install --quiet --quiet guidellm 'lm-eval[api]'
.venv/bin/pip install --quiet --quiet playwright anthropic langchain-anthropic langchain-openai

command -v chromium >/dev/null || {
  echo "Install Chromium, for the report's test (Debian's package is chromium)." >&2
  exit 2
}

# Debian's package is only unpacked: installing it would start a service.
if ! command -v promtool >/dev/null; then
  mkdir -p .venv/prometheus
  cd .venv/prometheus
  apt-get download prometheus || {
    echo "Install Prometheus, with promtool. On Debian, apt-get update is enough." >&2
    exit 2
  }
  dpkg --extract prometheus_*.deb .
fi
