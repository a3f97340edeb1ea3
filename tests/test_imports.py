"""Importing a public package does not load the slow libraries that only some calls need."""

import subprocess
import sys

import pytest

import dmlstats

needs_lazy_imports = pytest.mark.skipif(
    sys.version_info < (3, 15), reason="Python ignores __lazy_modules__ before 3.15."
)


@pytest.mark.parametrize(
    ("packages", "unexpected"),
    [
        ([], {"numba", "pandas", "scipy", "sklearn"}),
        (dmlstats._MODULES, {"cupy", "dask.array", "dask.dataframe", "distributed", "matplotlib"}),
        pytest.param(dmlstats._MODULES, {"numba"}, marks=needs_lazy_imports),
        pytest.param(["metrics", "plots", "stats"], {"scipy.sparse"}, marks=needs_lazy_imports),
        pytest.param(["opg", "plots"], {"scipy.optimize", "sklearn"}, marks=needs_lazy_imports),
    ],
)
def test_packages_do_not_import_unused_libraries(packages, unexpected):
    modules = ["dmlstats", *(f"dmlstats.{package}" for package in packages)]
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not unexpected.intersection(imported)
