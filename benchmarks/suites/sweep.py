"""Every public function and method, on every kind of input, against its fastest peer."""

from __future__ import annotations

import math
import os
import re
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import dask
import numpy as np
import scipy.sparse
from distributed import Client
from threadpoolctl import threadpool_limits

import dmlstats
from benchmarks import limits, report
from benchmarks.cluster import start_two_workers
from benchmarks.data import Shape
from benchmarks.implementations import import_object
from benchmarks.peer_process import (
    EXTERNAL_PEERS,
    PEER_PYTHON,
    ExternalCall,
    drop_unavailable,
    run_in_peer_process,
)
from benchmarks.suites.sweep_call import Call
from benchmarks.suites.sweep_inputs import (
    CASES,
    N_PARTITIONS,
    Case,
    Input,
    get_dask_collections,
    persist_result,
    release_result,
)
from benchmarks.suites.sweep_summary import Outcome, summarize
from benchmarks.timing import wait_until_idle

BASE = Shape(250_000, 37)
# Results are compared, and peers tested, on this many times fewer rows.
SAMPLE_DIVISOR = 16
# A peer estimated to exceed both SLOW_SECONDS and SLOW_RATIO × our time is not run in full.
SLOW_SECONDS, SLOW_RATIO = 0.15, 4
MAX_IMPORT_SECONDS = 5  # The maximum time to import a peer.
RELEASE_SECONDS = 0.01  # Until the scheduler releases a result, it reuses it.
MIN_ROUND_SECONDS = 0.015
COMPARED_ROWS = 2000
COLUMNS = (
    "call", "input", "ours", "fastest peer", "apart", "peer ÷ ours", "limit", "ours ÷ target",
    "result",
)  # fmt: skip

_ONLY_CONSTRUCTS = "It only calls the constructor of its class."
EXEMPT_CALLS = {
    "collectives": "They move bytes between ranks, which the ranks suite times.",
    "devices": "They hold memory and streams, and do no work on tables.",
    "opg": "It runs the summaries and solvers of the estimators, inside ranks, and has no peer.",
    "plots": "Their passes are those of stats, and the rest is Matplotlib's time.",
    "metrics.auc": "It sums the trapezoids of a curve in memory.",
    "metrics.fbeta_score": "It makes the pass of f1_score.",
    "metrics.classification_report": "It makes the pass of f1_score.",
    "get_num_threads": "It does no work on data.",
    "precompile": "It does no work on data, and the start-up suite times compilation.",
    "set_num_threads": "It does no work on data.",
    "calibration.calibration_curve": "The job calibration-curve times it.",
    "compose.make_column_selector": "It looks only at names and types.",
    "compose.make_column_transformer": _ONLY_CONSTRUCTS,
    "linear_model.Inference": "It is a result, and the memory suite times the passes behind it.",
    "pipeline.make_pipeline": _ONLY_CONSTRUCTS,
    "pipeline.make_union": _ONLY_CONSTRUCTS,
    "formula.FormulaRegression": "It is what ols and glm fit.",
    "datasets.load_boston": "It reads a small file as the other loaders do, and has no peer.",
    "datasets.load_digits_graph": "It is load_digits and then kneighbors, and has no peer.",
}


def list_calls() -> list[Call]:
    # Imported on use: building the calls loads every estimator.
    from benchmarks.suites import (
        sweep_estimators,
        sweep_features,
        sweep_forests,
        sweep_functions,
        sweep_inference,
        sweep_mixture,
        sweep_text,
    )

    return [
        *sweep_functions.CALLS,
        *sweep_inference.CALLS,
        *sweep_estimators.CALLS,
        *sweep_features.CALLS,
        *sweep_forests.CALLS,
        *sweep_mixture.CALLS,
        *sweep_text.CALLS,
    ]


class Trial(NamedTuple):
    """A peer's time, and its difference from dmlstats. `sampled` times are estimates."""

    name: str
    seconds: float
    error: float
    sampled: bool = False


@dataclass
class Stopwatch:
    """Wall time on all cores, or with `one_thread`, CPU time, which other work affects less."""

    one_thread: bool
    repeats: int
    pause: float = 0

    def time_once(self, call: Callable[[], Any] | ExternalCall) -> tuple[Any, float]:
        if isinstance(call, ExternalCall):
            return call.measure(self.time_once)
        clock = time.process_time if self.one_thread else time.perf_counter
        if self.pause:
            time.sleep(self.pause)
        start = clock()
        return persist_result(call()), clock() - start

    def time_best(
        self, call: Callable[[], Any] | ExternalCall, min_repeats: int = 1
    ) -> tuple[Any, float]:
        """Return a result and the best time. Even a slow call runs `min_repeats` times."""
        if isinstance(call, ExternalCall):
            return call.measure(partial(self.time_best, min_repeats=min_repeats))
        result, times = None, []
        while len(times) < min_repeats or sum(times) < self._get_time_budget(len(times)):
            release_result(result)
            del result
            result, seconds = self.time_once(call)
            times.append(seconds)
        return result, min(times)

    def _get_time_budget(self, round_count: int) -> float:
        return SLOW_SECONDS if round_count < self.repeats else MIN_ROUND_SECONDS

    @cached_property
    def rates(self) -> tuple[float, float]:
        """The bytes read and the operations done in a second."""
        if not self.one_thread:
            return limits.measure_read_bandwidth(), limits.measure_gemm_rate("float64")
        words, square = np.ones(2**24, np.int64), np.ones((768, 768))
        read, product = self.time_best(words.max)[1], self.time_best(lambda: square @ square)[1]
        return words.nbytes / read, 2 * len(square) ** 3 / product


@dataclass
class Sweep:
    base: Shape
    stopwatch: Stopwatch
    directory: Path
    outcomes: list[Outcome] = field(default_factory=list)
    # The peers' results on samples, which are reused for Dask input that is computed for them.
    _sample_results: dict[Any, dict[Any, tuple[float, Any]]] = field(default_factory=dict)

    def measure_rows(self, calls: list[Call], case: Case) -> Iterator[report.Row]:
        get_shape = partial(Call.shape, case=case, base=self.base)
        for shape, group in groupby(sorted(calls, key=get_shape), get_shape):
            full_input = Input(case, shape, self.directory)
            sample = full_input.shrink(SAMPLE_DIVISOR)
            for call in group:
                row = dict.fromkeys(COLUMNS, "") | {
                    "call": call.name,
                    "input": f"{shape} {case.name}",
                }
                try:
                    yield row | self._measure_call(call, full_input, sample)
                except Exception as error:  # The run fails at its end, with the other results kept.
                    outcome = Outcome(call.name, case.name, 0, math.inf, False, case.small)
                    self.outcomes.append(outcome)
                    yield row | {"result": f"**failed**: {error!r:.200}"}

    def _measure_call(self, call: Call, full_input: Input, sample: Input) -> report.Row:
        case = full_input.case
        expected = _extract_values(call, persist_result(call.bind(call.candidate, sample)()))
        # The first call on long input may compile kernels that the sample did not need.
        may_compile = case.partitions <= N_PARTITIONS
        result, seconds = self._time(call.bind(call.candidate, full_input), case, 1 + may_compile)
        limit = self._compute_limit(call, full_input, result)
        expected_full = None if case.on_dask else _extract_values(call, result)
        del result

        peer = self._find_fastest_peer(call, full_input, sample, seconds, expected, expected_full)
        if peer is None:
            peer = self._time_peer_after_compute(call, full_input, sample, seconds, expected)
        allowance = 0.03 if case.on_dask else 0.001
        # Ignore the column count: a call on one long column is not small.
        target_shape = full_input.shape if case.small else Shape(limits.SMALL_VALUES, 2)
        bound = limits.compute_target(
            target_shape, peer.seconds, limit, speedup=2, allowance=allowance
        )
        agreed = peer.error <= call.tolerance
        ratios = peer.seconds / seconds, seconds / bound
        self.outcomes.append(Outcome(call.name, case.name, *ratios, agreed, case.small))
        return {
            "ours": report.format_duration(seconds),
            "fastest peer": f"{peer.name} {'~' * peer.sampled}"
            + report.format_duration(peer.seconds),
            "apart": f"{peer.error:.0e}" + ("" if agreed else " **differs**"),
            "peer ÷ ours": report.format_ratio(peer.seconds, seconds),
            "limit": report.format_duration(limit),
            "ours ÷ target": report.format_ratio(seconds, bound),
            "result": report.format_verdict(seconds, bound),
        }

    def _time(self, run: Any, case: Case, min_repeats: int = 1) -> tuple[Any, float]:
        if not (case.small or self.stopwatch.one_thread):
            wait_until_idle()
        return self.stopwatch.time_best(run, min_repeats)

    def _find_fastest_peer(
        self,
        call: Call,
        full_input: Input,
        sample: Input,
        candidate_seconds: float,
        expected: Any,
        expected_full: Any,
    ) -> Trial | None:
        """Return the fastest peer within tolerance. In memory, fall back to the closest."""
        case, peers = full_input.case, drop_unavailable(call.get_peers(full_input.case))
        # On Dask the time is mostly that of the tasks, which do not shrink with the rows.
        scale = case.partitions / sample.case.partitions
        scale = scale if case.on_dask else full_input.shape.n / sample.shape.n
        trials = []
        for name in peers:
            with suppress(Exception):  # Skip a peer that fails on this input.
                seconds, values = self._run_on_sample(call, name, sample)
                error = _compute_difference(values, expected)
                trials.append(Trial(name, scale * seconds, error, sample is not full_input))
        agreeing = sorted((t for t in trials if t.error <= call.tolerance), key=_get_seconds)
        if not agreeing:
            no_peer = Trial("none", math.inf, math.inf)
            return None if case.on_dask else min([*trials, no_peer], key=lambda t: t.error)

        slow = max(SLOW_SECONDS, SLOW_RATIO * candidate_seconds)
        measured = []
        for trial in agreeing:
            if not trial.sampled or trial.seconds > slow:
                measured.append(trial)
                continue
            result, seconds = self._time(_bind_peer(call, trial.name, full_input), case)
            error = (
                0.0
                if expected_full is None
                else _compute_difference(_extract_values(call, result), expected_full)
            )
            measured.append(Trial(trial.name, seconds, max(error, trial.error)))
            if error <= call.tolerance:
                slow = min(slow, 2 * seconds)
        return min(measured, key=lambda trial: (trial.error > call.tolerance, trial.seconds))

    def _run_on_sample(self, call: Call, name: str, sample: Input) -> tuple[float, Any]:
        """Return a peer's time and values. Its very first call may have loaded a library."""
        results, key = (
            self._sample_results.setdefault((call.name, name), {}),
            (sample.shape, sample.case.kind),
        )
        if key not in results:
            run = _bind_peer(call, name, sample)
            result, seconds = self.stopwatch.time_once(run)
            if sample.case.small or (not results and seconds < MAX_IMPORT_SECONDS):
                release_result(result)
                result, seconds = (
                    self.stopwatch.time_best if sample.case.small else self.stopwatch.time_once
                )(run)
            results[key] = seconds, _extract_values(call, result)
        return results[key]

    def _time_peer_after_compute(
        self, call: Call, full_input: Input, sample: Input, candidate_seconds: float, expected: Any
    ) -> Trial:
        peer = self._find_fastest_peer(
            call, full_input.in_memory, sample.in_memory, candidate_seconds / 4, expected, None
        )
        gather_seconds = self._time_baseline("gather", call, full_input, dask.compute)
        return peer._replace(name=f"compute, {peer.name}", seconds=peer.seconds + gather_seconds)

    def _compute_limit(self, call: Call, full_input: Input, result: Any) -> float:
        if full_input.case.interface in {"lazy", "parquet"}:
            return self._time_baseline("read", call, full_input, _read_partitions)
        bandwidth, rate = self.stopwatch.rates
        n_bytes = _count_bytes(result) + sum(_count_bytes(full_input[role]) for role in call.roles)
        return max(
            n_bytes / bandwidth, full_input.shape.n * call.operations(full_input.shape.p) / rate
        )

    def _time_baseline(
        self, name: str, call: Call, full_input: Input, function: Callable[..., Any]
    ) -> float:
        if (name, call.roles) not in full_input.cache:
            tables = [full_input[role] for role in call.roles]
            full_input.cache[name, call.roles] = self.stopwatch.time_best(
                lambda: function(*tables) and None
            )[1]
        return full_input.cache[name, call.roles]


def _bind_peer(call: Call, peer_name: str, data: Input) -> Callable[[], Any] | ExternalCall:
    if peer_name not in EXTERNAL_PEERS:
        return call.bind(call.get_peers(data.case)[peer_name], data)
    # The peer process draws the same input from its seeds.
    description = Input(data.case, data.shape, data.directory)
    return ExternalCall(_bind_external_peer, call.name, peer_name, description)


def _bind_external_peer(call_name: str, peer_name: str, data: Input) -> Callable[[], Any]:
    (call,) = (call for call in list_calls() if call.name == call_name)
    return call.bind(call.get_peers(data.case)[peer_name], data)


def _get_seconds(trial: Trial) -> float:
    return trial.seconds


def _read_partitions(table: Any, *_: Any) -> None:
    """Read the first table, which is much larger than the others."""
    if hasattr(table, "map_partitions"):
        table.map_partitions(lambda partition: partition.iloc[:1].copy()).compute()
    else:
        first_rows = {"chunks": (1, *table.shape[1:]), "dtype": table.dtype}
        table.map_blocks(lambda block: block[:1].copy(), **first_rows).compute()


def _count_bytes(result: Any) -> int:
    if isinstance(result, list | tuple):
        return sum(map(_count_bytes, result))
    if scipy.sparse.issparse(result):
        return result.data.nbytes + result.indices.nbytes
    if hasattr(result, "memory_usage"):
        return int(np.sum(result.memory_usage(index=False)))
    return int(np.nan_to_num(getattr(result, "nbytes", 0)))


def _extract_values(call: Call, result: Any) -> np.ndarray:
    """Return the compared values of a result. Of a long one, return evenly spaced rows."""
    values = call.extract_values(
        dask.compute(result)[0] if get_dask_collections(result) else result
    )
    values = values.compute() if dask.is_dask_collection(values) else values
    values = values if scipy.sparse.issparse(values) else np.atleast_1d(np.asarray(values))
    values = values[:: 1 + values.shape[0] // COMPARED_ROWS]
    return values.toarray() if scipy.sparse.issparse(values) else values.copy()


def _compute_difference(peer_values: np.ndarray, candidate: np.ndarray) -> float:
    """Return the largest difference over the largest value, or the fraction of differing labels."""
    if peer_values.shape != candidate.shape:
        return math.inf
    if (candidate.dtype.kind != "f" and len(candidate) > 100) or isinstance(candidate.flat[0], str):
        return float(np.mean(peer_values != candidate))
    peer_values, candidate = peer_values.astype(float), candidate.astype(float)
    difference = np.where(
        np.isnan(peer_values) & np.isnan(candidate), 0, np.abs(peer_values - candidate)
    )
    return float(np.nan_to_num(difference.max() / np.nanmax(np.abs(candidate)), nan=math.inf))


def _limit_to_one_thread(stack: ExitStack) -> None:
    os.environ["POLARS_MAX_THREADS"] = "1"
    dmlstats.set_num_threads(1)
    import_object("sklearn.cluster.KMeans")  # Only libraries that are loaded can be limited.
    stack.enter_context(threadpool_limits(1))
    if PEER_PYTHON:
        run_in_peer_process(_limit_intelex_to_one_thread)


def _limit_intelex_to_one_thread() -> None:
    with suppress(ImportError):  # It has no build for Arm.
        import_object("daal4py.daalinit")(1)
    threadpool_limits(1)


def _start_cluster(one_thread: bool) -> Client:
    if not one_thread:
        return start_two_workers()
    # In this process, so that its CPU time covers the worker's.
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    return Client(processes=False, protocol="tcp://", host="127.0.0.1", **options)


def run(options: Namespace) -> None:
    calls = [call for call in list_calls() if re.search(options.call, call.name)]
    cases = [case for case in CASES if re.search(options.case, case.name)]
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        if options.cpu_time:
            _limit_to_one_thread(stack)
        stopwatch = Stopwatch(options.cpu_time, options.repeats)
        directory = Path(stack.enter_context(TemporaryDirectory()))
        sweep = Sweep((options.shape or [BASE])[0], stopwatch, directory)

        def generate_rows() -> Iterator[report.Row]:
            for on_dask, group in groupby(cases, lambda case: case.on_dask):
                if on_dask:
                    stack.enter_context(_start_cluster(options.cpu_time))
                    stopwatch.pause = RELEASE_SECONDS
                for case in group:
                    yield from sweep.measure_rows(
                        [call for call in calls if call.applies_to(case)], case
                    )

        caption = (
            f"{'CPU time on one thread' if options.cpu_time else 'Wall time'}, in float64. The "
            "target is max(peer ÷ 2, limit ÷ 0.8), or on small input the peer plus 1 ms, or 30 ms "
            f"on Dask. A time after ~ is estimated from {SAMPLE_DIVISOR} times fewer rows. Here no "
            "reference is computed: `apart` is how far the peer's result is from ours."
        )
        report.print_table("Sweep", caption, generate_rows())
    summarize(sweep.outcomes)
