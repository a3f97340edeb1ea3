from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dmlstats._engine.core.tokenize import compute_token


@dataclass(frozen=True)
class Shift:
    amount: object

    @cached_property
    def doubled(self):
        return 2 * self.amount


def test_equal_values_share_a_token_regardless_of_identity_and_cached_properties():
    array, with_cached_property = np.arange(3.0), Shift(np.arange(3.0))
    assert with_cached_property.doubled[1] == 2
    assert compute_token(with_cached_property) == compute_token(Shift(array))
    assert compute_token(partial(max, array, array)) == compute_token(
        partial(max, array, array.copy())
    )


def test_any_difference_gives_another_token():
    array, cycle = np.arange(6.0), []
    cycle.append(cycle)
    square = array[:4].reshape(2, 2)
    values = [array, array + 1, array[::2], array[1::2], array.view(int), square, square.T]
    values += [1, 1.0, "1", np.array(["a"], object), np.array(["b"], object), cycle]
    values += [lambda: 1, lambda: 2]
    assert len({compute_token(Shift(value)) for value in values}) == len(values)
