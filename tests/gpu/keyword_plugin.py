"""A pytest plugin for ci/gpu, which selects tests from the whole tree by keyword."""

import pytest

# An offline GPU machine may lack these test dependencies, which no GPU test needs.
OPTIONAL_MODULES = ("nbclient", "nbformat", "polars", "zarr")


def pytest_itemcollected(item):
    """Make `-k CuPy` also select every test that has the `cuda` fixture."""
    if "cuda" in getattr(item, "fixturenames", ()):
        item.extra_keyword_matches.add("CuPy")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skip a test file that imports a missing optional module."""
    report = yield
    for name in OPTIONAL_MODULES:
        if report.failed and f"No module named '{name}'" in report.longreprtext:
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 1, f"{name} is not installed.")
    return report
