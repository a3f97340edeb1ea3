import re
from types import ModuleType

import dmlstats
from benchmarks.suites import sweep, sweep_inputs


def list_public_names():
    for name in dmlstats.__all__:
        member = getattr(dmlstats, name)
        if not isinstance(member, ModuleType):
            yield name
        elif name not in sweep.EXEMPT_CALLS:
            yield from (f"{name}.{inner}" for inner in member.__all__ if inner != "text")
    yield from (
        f"feature_extraction.text.{name}" for name in dmlstats.feature_extraction.text.__all__
    )


def test_every_public_name_is_swept_or_exempt():
    swept = {re.match(r"\w+(\.text)?(\.\w+)?", call.name)[0] for call in sweep.list_calls()}
    exempt = set(sweep.EXEMPT_CALLS) - {*dmlstats._MODULES}
    assert set(list_public_names()) == swept | exempt
    assert not swept & exempt


def test_every_case_and_call_is_used():
    calls, cases = sweep.list_calls(), sweep_inputs.CASES
    assert all(any(call.applies_to(case) for case in cases) for call in calls)
    assert all(any(call.applies_to(case) for call in calls) for case in cases)
    assert set(sweep_inputs.FAMILIES) <= {call.name for call in calls}
