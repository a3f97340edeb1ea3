#!/usr/bin/env bash
# Rehearse ci/gpu, with the core tests, in an environment like an offline GPU machine's: Python 3.12
# without Dask, to which ci/gpu adds dask-cuda's release of it. It needs uv, which UV can name.
set -euo pipefail
cd "$(dirname "$0")/.."

uv=${UV:-uv}
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT

python=$(ci/find_python.sh 3.12)
"$uv" venv --quiet --seed --python "$python" "$venv"
"$uv" pip install --quiet --python "$venv" --requirements pyproject.toml --extra test
# A GPU machine may lack Polars and Zarr too, whose tests ci/gpu must then skip.
"$uv" pip uninstall --quiet --python "$venv" dask distributed polars zarr

export PYTHON=$venv/bin/python
ci/gpu --fetch
ci/gpu --rehearse
