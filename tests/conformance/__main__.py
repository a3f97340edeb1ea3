"""Run the tests of the installed scikit-learn, with our classes and functions in place of its."""

import argparse
import os
import sys
from pathlib import Path

import pytest
import sklearn

from tests.conformance.plugin import ConformancePlugin
from tests.conformance.substitution import install_import_hook
from tests.conformance.suite import load_suites


def main() -> int:
    suites = load_suites()
    parser = argparse.ArgumentParser(
        "python -m tests.conformance",
        description=__doc__,
        epilog="Other options go to pytest, in the form --tb=short or -kNAME.",
        allow_abbrev=False,
    )
    parser.add_argument("suites", nargs="*", choices=list(suites), help="the default is all")
    parser.add_argument("--max-cases", type=int, default=2, help="cases counted for each test")
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="run one test in N")
    arguments, pytest_options = parser.parse_known_args()
    selected = [suites[name] for name in arguments.suites or suites]
    install_import_hook({suite.package for suite in suites.values()})
    root = Path(sklearn.__file__).parent
    options = [
        f"--config-file={os.devnull}", f"--rootdir={root}", f"--confcutdir={root}",
        "-pno:cacheprovider", "-pno:hypothesispytest", "--timeout=180", "--quiet", "--tb=short",
        "--disable-warnings", "--continue-on-collection-errors",
    ]  # fmt: skip
    modules = [str(root / module) for suite in selected for module in suite.modules]
    plugin = ConformancePlugin(selected, arguments.max_cases, arguments.sample)
    return pytest.main([*options, *pytest_options, *modules], [plugin])


if __name__ == "__main__":
    sys.exit(main())
