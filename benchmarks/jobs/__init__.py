"""The table of jobs. To benchmark a new feature, add a job to one of these modules."""

from collections.abc import Callable
from typing import Any

from benchmarks.data import JobInput
from benchmarks.jobs import (
    core,
    dbscan,
    evaluation,
    features,
    forests,
    formula,
    glm,
    groups,
    inference,
    inspection,
    kmeans,
    linear,
    mixture,
    neighbors,
    pipelines,
    quantiles,
    selection,
    sparse,
    wide,
)

_MODULES = (
    core,
    quantiles,
    groups,
    inference,
    linear,
    glm,
    kmeans,
    dbscan,
    mixture,
    neighbors,
    forests,
    sparse,
    wide,
    pipelines,
    features,
    formula,
    selection,
    evaluation,
    inspection,
)
JOBS = {name: job for module in _MODULES for name, job in module.JOBS.items()}
# With those that only the out-of-core suite can run.
ALL_JOBS = JOBS | inference.OUT_OF_CORE_JOBS


def bind_peer(job_name: str, peer_name: str, data: JobInput) -> Callable[[], Any]:
    """Return the call of a job's peer. The peer process uses this, so it takes names."""
    job = JOBS[job_name]
    return job.bind(job.peers[peer_name], data)
