"""The shuffle of messages through files."""

from pathlib import Path

import dask
import numpy as np
import pytest

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.operations import exchange
from tests.input_formats import make_dask_array

EXPECTED = [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def create_datasets():
    tables = make_dask_array((2, 0, 3, 1, 4), np.arange(10)), np.arange(10, 12)
    return list(map(Dataset.from_arguments, tables))


def exchange_remainders(receive=list, forward=None):
    def send(block):
        return [(value % 3, value) for value in block.X.panels[0][:, 0].tolist()]

    return exchange.exchange_messages(create_datasets(), send, receive, forward)


def test_workers_get_messages_in_order_and_remove_their_files(on_cluster):
    assert exchange_remainders() == EXPECTED
    assert exchange_remainders(forward=lambda values: [(7, sum(values))]) == [[18, 22, 26]]
    for directory in on_cluster.run(lambda dask_worker: dask_worker.local_directory).values():
        assert not list(Path(directory).glob("dmlstats-exchange-*"))


def test_files_are_removed_after_an_error(tmp_path):
    with dask.config.set({"temporary-directory": tmp_path}), pytest.raises(ZeroDivisionError):
        exchange_remainders(lambda _: 1 / 0)
    assert not list(tmp_path.iterdir())


def test_a_task_that_outlasts_an_interrupt_leaves_no_file(tmp_path, monkeypatch):
    stores = []

    def interrupt(store, *_):
        stores.append(store)
        raise KeyboardInterrupt

    monkeypatch.setattr(exchange, "_map_targets", interrupt)
    with dask.config.set({"temporary-directory": tmp_path}), pytest.raises(KeyboardInterrupt):
        exchange_remainders()
    stores[0].write(None, [(0, "late")])
    assert not list(tmp_path.iterdir())


def test_the_exchange_starts_again_if_files_are_lost(on_cluster, monkeypatch):
    map_targets, calls = exchange._map_targets, []

    def lose_files_once(store, function, files):
        if not calls:
            on_cluster.run(exchange._close_store, store)
        calls.append(store)
        return map_targets(store, function, files)

    monkeypatch.setattr(exchange, "_map_targets", lose_files_once)
    assert exchange_remainders() == EXPECTED
    assert len(calls) == 2
