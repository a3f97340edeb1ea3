"""The suites of scikit-learn's tests: one file in `suites/` for each of our packages.

A file has these keys:

- `package`: the name of the package, which is the same in both libraries.
- `modules`: scikit-learn's test modules for it, relative to its directory.
- `failures`: tables of a `kind` from `FAILURE_KINDS`, a `reason`, and the `tests` that fail for it.
  A test is `module.py::test_name[case]`, or `module.py::test_name` if all its counted cases fail.
- `signatures`: the reason for each difference that `test_signatures.py` finds, by its name.
"""

import importlib
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FAILURE_KINDS = {
    "algorithm": "inspect scikit-learn's own algorithm",
    "wording": "inspect scikit-learn's own wording",
    "accuracy": "expect a less accurate answer than ours",
    "difference": "meet a difference that the manual documents",
}


@dataclass(frozen=True)
class Suite:
    """`failures` has the kind of each listed test."""

    package: str
    modules: list[str]
    failures: dict[str, str]
    signatures: dict[str, str]


def load_suites() -> dict[str, Suite]:
    paths = sorted((Path(__file__).parent / "suites").glob("*.toml"))
    return {path.stem: _load_suite(path) for path in paths}


def _load_suite(path: Path) -> Suite:
    content = tomllib.loads(path.read_text())
    failures = {}
    for group in content.get("failures", []):
        if group["kind"] not in FAILURE_KINDS or not group["reason"]:
            raise ValueError(f"{path}: expected a reason and a kind in {list(FAILURE_KINDS)}.")
        failures |= dict.fromkeys(group["tests"], group["kind"])
    return Suite(content["package"], content["modules"], failures, content.get("signatures", {}))


def pair_public_objects(package: str) -> dict[str, tuple[Any, Any]]:
    """Return scikit-learn's object and ours, for each name that both export from `package`."""
    reference = importlib.import_module(f"sklearn.{package}")
    module = importlib.import_module(f"dmlstats.{package}")
    pairs = {
        name: (getattr(reference, name, None), getattr(module, name)) for name in module.__all__
    }
    return {
        name: (expected, actual)
        for name, (expected, actual) in pairs.items()
        if callable(expected) and expected is not actual
    }
