"""The pytest plugin that selects scikit-learn's tests, and compares their results with the lists.

A case is not counted if its test reads a private attribute, if scikit-learn skips it, or if it
passes without running any code of the suite's package. The first `max_cases` others of each test
are counted.
"""

import sys
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import dmlstats
from tests.conformance.source_analysis import list_identifiers, reads_private_attribute
from tests.conformance.suite import FAILURE_KINDS, Suite, pair_public_objects

MIN_PASS_RATE = 0.85
_TOOL_ID = 4
_ASSERTIONS = AssertionError, pytest.fail.Exception


def _is_failed_assertion(error: BaseException) -> bool:
    # `pytest.warns` issues an unmatched warning again, which the test may have made an error.
    return isinstance(error.__context__ if isinstance(error, Warning) else error, _ASSERTIONS)


class ConformancePlugin:
    """Runs `suites`, or with `sampling_interval` about one in so many of their tests."""

    def __init__(self, suites: list[Suite], max_cases: int, sampling_interval: int) -> None:
        self._suites = {module: suite for suite in suites for module in suite.modules}
        self._max_cases = max_cases
        self._sampling_interval = sampling_interval
        self._case_counts: Counter[str] = Counter()
        self._outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._unused_entries = {
            (suite.package, entry) for suite in suites for entry in suite.failures
        }
        self._private_tests: set[str] = set()
        self._executed_files: set[str] = set()
        self._errors: list[str] = []

    def pytest_configure(self):
        sys.monitoring.use_tool_id(_TOOL_ID, "conformance")
        sys.monitoring.register_callback(_TOOL_ID, sys.monitoring.events.PY_START, self._record)
        sys.monitoring.set_events(_TOOL_ID, sys.monitoring.events.PY_START)

    def _record(self, code, instruction_offset):
        self._executed_files.add(code.co_filename)
        return sys.monitoring.DISABLE

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector, name, obj):
        """Drop a test before its cases are generated, of which some tests have thousands."""
        if not isinstance(collector, pytest.Module) or not name.lower().startswith("test"):
            return None
        names = pair_public_objects(self._suites[collector.nodeid].package)
        if zlib.crc32(name.encode()) % self._sampling_interval:
            return []
        if list_identifiers(collector.path, name).isdisjoint(names):
            return []
        if reads_private_attribute(collector.path, name):
            self._private_tests.add(f"{collector.nodeid}::{name}")
            return []
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        for item in [] if session.config.option.collectonly else session.items:
            if session.shouldfail or session.shouldstop:
                break
            if self._case_counts[item.nodeid.partition("[")[0]] < self._max_cases:
                self._executed_files.clear()
                sys.monitoring.restart_events()
                # Which item runs next is not known yet, so every fixture is torn down.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.skipped or not (
            report.when == "call" or (report.when == "setup" and report.failed)
        ):
            return report
        module = item.nodeid.partition("::")[0]
        suite = self._suites[module]
        if report.passed and not self._has_executed(suite.package):
            report.outcome = "skipped"
            report.longrepr = module, 0, f"It runs no code of dmlstats.{suite.package}."
            return report
        self._case_counts[item.nodeid.partition("[")[0]] += 1
        case = item.path.name + item.nodeid.removeprefix(module)
        entry = case if case in suite.failures else case.partition("[")[0]
        kind = suite.failures.get(entry)
        if kind == "wording" and report.failed and not _is_failed_assertion(call.excinfo.value):
            kind = None  # The test met another exception, so more than a message differs.
        self._unused_entries.discard((suite.package, entry))
        self._outcomes[module]["passed" if report.passed else kind or "unlisted"] += 1
        if kind and report.passed:
            report.outcome, report.longrepr = "failed", f"{entry} is listed, but it passes."
        elif kind:
            report.outcome, report.wasxfail = "skipped", kind
        return report

    def _has_executed(self, package: str) -> bool:
        directory = str(Path(dmlstats.__file__).parent / package.replace(".", "/"))
        return any(path.startswith(directory) for path in self._executed_files)

    def pytest_sessionfinish(self, session):
        if self._sampling_interval > 1 or session.config.option.keyword or session.shouldfail:
            return
        self._errors = [
            f"{entry} is listed for {package}, but it is not counted."
            for package, entry in sorted(self._unused_entries)
        ]
        total = sum(self._outcomes.values(), Counter())
        if total["passed"] < MIN_PASS_RATE * total.total():
            self._errors.append(f"Fewer than {MIN_PASS_RATE:.0%} of the cases pass.")
        if self._errors:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        write = terminalreporter.write_line
        terminalreporter.section("conformance")
        total = sum(self._outcomes.values(), Counter())
        for name, counts in [*self._outcomes.items(), ("all", total)]:
            rate = counts["passed"] / max(counts.total(), 1)
            write(f"{name:<72}{counts['passed']:>5} of {counts.total():>4} {rate:>7.1%}")
        for kind, description in (FAILURE_KINDS | {"unlisted": "are not listed"}).items():
            write(f"{total[kind]:>5} failures {description}")
        write(f"{len(self._private_tests):>5} tests read private attributes, and were not run")
        for error in self._errors:
            write(error, red=True)
