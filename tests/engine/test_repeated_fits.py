"""Repeated fits leave no objects behind, on the client or on the workers."""

import gc
import sys
from collections import Counter
from collections.abc import Collection

import numpy as np
from distributed.batched import BatchedSend

from dmlstats.cluster import KMeans
from dmlstats.linear_model import Ridge
from tests.input_formats import make_dask_array

ROUNDS = 5


def count_objects():
    """Count the package's instances by class, and the entries of its modules' containers."""
    for value in gc.get_objects():
        if type(value) is BatchedSend:  # Dask's bounded log holds the arguments of recent tasks.
            value.recent_message_log.clear()
    gc.collect()
    classes = Counter(map(type, gc.get_objects()))
    counts = Counter[str]()
    for cls, count in classes.items():
        if str(cls.__module__).startswith("dmlstats"):
            counts[f"{cls.__module__}.{cls.__qualname__}"] += count
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if module_name.startswith("dmlstats") else ():
            if isinstance(value, Collection) and not isinstance(value, np.ndarray):
                counts[f"{module_name}.{name}"] = len(value)
            elif hasattr(value, "cache_parameters"):
                counts[f"{module_name}.{name}"] = value.cache_info().currsize
    return counts


def test_object_counts_do_not_grow_with_the_number_of_fits(on_cluster, rng):
    lazy = make_dask_array((20,) * 4, rng.random((80, 3)))
    persisted = lazy.persist()

    def run_fits():
        for X in (lazy, persisted):
            Ridge().fit(X, X[:, 0])
            KMeans(2, max_iter=2, random_state=0).fit(X)

    def count_everywhere():
        return {"client": count_objects(), **on_cluster.run(count_objects)}

    def list_growth():
        growth = (counts - before[process] for process, counts in count_everywhere().items())
        return [item for counts in growth for item in counts.items() if item[1] >= ROUNDS]

    run_fits()
    before = count_everywhere()
    for _ in range(ROUNDS):
        run_fits()
    # Workers release a fit's tasks after it has returned, so an entry from one round may remain.
    assert list_growth() == []
