#!/usr/bin/env bash
# Print the path of a Python of a given version: from PATH or pyenv, or else installed from
# conda-forge into the checkout.
#
# Usage: ci/find_python.sh 3.12
set -euo pipefail
cd "$(dirname "$0")/.."

version=$1
prefix=$PWD/.venv-python$version

# A pyenv shim needs the variable. Debian's Python can lack ensurepip, which venv needs.
script='import ensurepip, sys; print(sys.executable)'
for python in "python$version" "$prefix/bin/python"; do
    if PYENV_VERSION=$version "$python" -c "$script" 2> /dev/null; then
        exit
    fi
done
if ! command -v micromamba > /dev/null; then
    echo "Neither python$version nor micromamba is on PATH. Install one of them." >&2
    exit 1
fi
micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    "python=$version" >&2
echo "$prefix/bin/python"
