#!/usr/bin/env bash
# Install the last commit as users do, outside the checkout, and run the README's example from it.
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH NUMBA_CACHE_DIR XDG_CACHE_HOME

"${PYTHON:-python3}" -m venv venv
python=$scratch/venv/bin/python
# A clone has no stale build directory that could hide a file missing from the wheel.
git -c advice.detachedHead=false clone --quiet "$checkout" source
awk '/^```python$/ {inside = 1; next} inside && /^```$/ {exit} inside' source/README.md > example.py
if [[ ! -s example.py ]]; then
    echo "README.md has no Python example" >&2
    exit 1
fi

echo "== The wheel's contents"
"$python" -m pip wheel --quiet --no-deps --wheel-dir dist ./source
"$python" "$checkout/ci/check_wheel.py" dist/*.whl source

echo "== The example, from the wheel, read-only and with nowhere to cache kernels"
"$python" -m pip install --quiet dist/*.whl
mkdir home
chmod -R a-w home venv
as_user=(env "HOME=$scratch/home")
if ((EUID == 0)); then
    # Root obeys file modes only once it has lost the capability to override them.
    as_user+=(setpriv --bounding-set=-dac_override --inh-caps=-dac_override)
fi
if "${as_user[@]}" touch home/probe 2> /dev/null; then
    echo "could not make the install read-only" >&2
    exit 1
fi
"${as_user[@]}" "$python" example.py
chmod -R u+w venv

echo "== The example, from a git URL"
"$python" -m pip uninstall --quiet --yes dmlstats
"$python" -m pip install --quiet "git+file://$scratch/source"
"$python" example.py
