#!/bin/sh
# Installs the servers and tools that `make test-cluster` starts, in .venv/cluster.
set -eu

command -v micromamba >/dev/null || {
  echo "make test-cluster needs micromamba, to install its servers from conda-forge." >&2
  exit 2
}
command -v ip >/dev/null || {
  echo "make test-cluster needs ip, from iproute2." >&2
  exit 2
}
.venv/bin/pip install --quiet --quiet --editable '.[s3,deepspeed]' 'psycopg[binary]'
# MLflow's server needs boto3. Left to find the one that s3fs allows, pip tries them all.
botocore=$(.venv/bin/python -c 'import botocore; print(botocore.__version__)')
.venv/bin/pip install --quiet --quiet "boto3==$botocore"
micromamba create --quiet --yes --prefix "$PWD/.venv/cluster" --channel conda-forge \
  postgresql seaweedfs etcd kubernetes-server kubernetes-client kustomize
