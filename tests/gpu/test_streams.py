"""Labels and predictions are ordered on the caller's stream."""

import numpy as np
import pytest

from dmlstats import stats
from dmlstats.devices import cpu_device
from dmlstats.naive_bayes import GaussianNB
from tests.devices.emulator import runtime


@pytest.mark.parametrize("features", [False, True])
def test_labels_on_a_gpu_follow_the_callers_stream(emulated, monkeypatch, features):
    import cupy

    monkeypatch.setattr(runtime, "FREE_BYTES", 2**14)
    plan = emulated.plan_blocks(2)
    monkeypatch.setattr(type(cpu_device()), "plan_blocks", lambda *_, **__: plan)
    labels = np.arange(2000) % 3
    with cupy.cuda.Stream(non_blocking=True):
        pending = cupy.asarray(labels)
        result = stats.mean(labels, by=pending) if features else stats.value_counts(pending)
    assert sorted(result.index) == [0, 1, 2]


def test_predicted_labels_belong_to_the_callers_stream(emulated, rng):
    import cupy

    X, y = rng.normal(size=(40, 2)), np.arange(40) % 2
    model, out = GaussianNB().fit(X, y), cupy.empty(40, int)
    predicted = model.predict(emulated.to_device(X))
    with emulated.activate():
        with runtime.find_stream(0):  # As another thread would.
            out[...] = predicted
        del predicted
        cupy.zeros(40).get()
    np.testing.assert_array_equal(out.get(), model.predict(X))
