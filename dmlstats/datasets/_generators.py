"""Lazy generators of Gaussian blobs, and of classification and regression problems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dmlstats._validation import check_integer, check_number, check_numbers, make_argument_error
from dmlstats.datasets._chunked_random import Chunks, Seed, create_random_table, create_rng

_GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2


def _check_float_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype`, which must be one that NumPy draws directly."""
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise make_argument_error(dtype, "dtype", "float32 or float64")
    return np.dtype(dtype)


def _broadcast_parameter(
    value: ArrayLike, name: str, size: int, *, min_value: float = -np.inf
) -> NDArray[np.float64]:
    """Return `size` numbers, given either that many or a scalar."""
    array = check_numbers(value, name, min_value=min_value)
    if array.shape not in {(), (size,)}:
        raise ValueError(f"{name} must be a scalar or have shape ({size},), got {array.shape}.")
    return np.full(size, array)


def _apportion_rows(n_rows: int, proportions: NDArray[np.float64]) -> NDArray[np.int64]:
    """Divide `n_rows` according to `proportions`, by the largest remainder method."""
    exact = n_rows * proportions / proportions.sum()
    sizes = exact.astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: n_rows - sizes.sum()]] += 1
    return sizes


def _assign_clusters(
    sizes: NDArray[np.int64], shuffle: bool, rng: np.random.Generator, rows: range
) -> NDArray[np.intp]:
    """Return the clusters of one page of `rows`. Without `shuffle`, each cluster is contiguous."""
    ends, indices = np.cumsum(sizes), np.arange(rows.start, rows.stop)
    if shuffle:
        # A stride coprime to n_rows visits each index once, and one near the golden section gives
        # every page an even mix of the clusters. Shuffling the page hides the pattern.
        n_rows = int(ends[-1])
        stride = next(s for s in count(int(n_rows * _GOLDEN_FRACTION)) if math.gcd(s, n_rows) == 1)
        indices = (rows.start * stride % n_rows + stride * rng.permutation(len(rows))) % n_rows
    return np.searchsorted(ends, indices, side="right")


def _draw_blobs_page(
    sizes: NDArray,
    shuffle: bool,
    centers: NDArray,
    deviations: NDArray,
    rng: np.random.Generator,
    rows: range,
    X: NDArray,
) -> NDArray:
    """Fill X, and return each row's cluster."""
    clusters = _assign_clusters(sizes, shuffle, rng, rows)
    rng.standard_normal(out=X, dtype=X.dtype)
    X *= deviations[clusters, np.newaxis]
    X += centers[clusters]
    return clusters


def _draw_centers(
    rng: np.random.Generator, centers: Any, n_features: int, center_box: tuple[float, float]
) -> NDArray:
    box = check_numbers(center_box, "center_box")
    if box.shape != (2,) or box[0] > box[1]:
        raise make_argument_error(center_box, "center_box", "a pair (low, high) with low <= high")
    if np.isscalar(centers):
        return rng.uniform(box[0], box[1], (check_integer(centers, "centers"), n_features))
    center_array = check_numbers(centers, "centers", max_ndim=2)
    if center_array.ndim != 2:
        raise make_argument_error(centers, "centers", "an integer or a 2-D array")
    return center_array


def _compute_cluster_sizes(n_samples: Any, n_clusters: int) -> NDArray[np.int64]:
    if np.ndim(n_samples) == 0:
        return _apportion_rows(check_integer(n_samples, "n_samples"), np.ones(n_clusters))
    sizes = [check_integer(size, "n_samples", min_value=0) for size in n_samples]
    if len(sizes) != n_clusters:
        raise ValueError(f"n_samples gives {len(sizes)} clusters, but centers gives {n_clusters}.")
    check_integer(sum(sizes), "sum(n_samples)")
    return np.array(sizes)


def make_blobs(
    n_samples: int | Sequence[int] = 100,
    n_features: int = 2,
    *,
    centers: int | ArrayLike | None = None,
    cluster_std: ArrayLike = 1.0,
    center_box: tuple[float, float] = (-10.0, 10.0),
    shuffle: bool = True,
    random_state: Seed = None,
    return_centers: bool = False,
    chunks: Chunks = "auto",
    dtype: DTypeLike = np.float64,
) -> tuple[Any, ...]:
    """Generate lazy, isotropic Gaussian clusters.

    Parameters
    ----------
    n_samples : int or sequence of int
        The total row count, divided equally among the clusters, or that of each cluster.
    n_features : int
        The columns of X, unless `centers` is an array, whose shape then sets it.
    centers : int or array of shape (n_centers, n_features), optional
        How many centers to draw, or the centers. By default 3, or one per entry of `n_samples`.
    cluster_std : float or array of shape (n_centers,)
        The standard deviation of each cluster.
    center_box : (float, float)
        The range from which the centers' coordinates are drawn.
    shuffle : bool
        Mix the clusters' rows. Otherwise each cluster is contiguous.
    random_state : int or numpy.random.RandomState, optional
        The seed. One seed gives the same rows whatever `chunks` is.
    return_centers : bool
        Also return the centers.
    chunks : int, str or tuple
        Rows in a partition, a size such as ``"64 MiB"``, or Dask's chunks for X.
    dtype : {float64, float32}
        The type of X and the centers.

    Returns
    -------
    X : dask.array.Array of shape (n_samples, n_features)
    y : dask.array.Array of shape (n_samples,)
        The cluster of each row, as int64.
    centers : numpy.ndarray of shape (n_centers, n_features)
        Only with ``return_centers=True``.

    Examples
    --------
    >>> from dmlstats.datasets import make_blobs
    >>> X, y = make_blobs([2, 3], shuffle=False, chunks=2, random_state=0)
    >>> X.chunks
    ((2, 2, 1), (2,))
    >>> y.compute()
    array([0, 0, 1, 1, 1])
    """
    dtype = _check_float_dtype(dtype)
    rng = create_rng(random_state)
    if centers is None:
        centers = np.size(n_samples) if np.ndim(n_samples) else 3
    center_array = _draw_centers(
        rng, centers, check_integer(n_features, "n_features"), center_box
    ).astype(dtype)
    sizes = _compute_cluster_sizes(n_samples, len(center_array))
    deviations = _broadcast_parameter(
        cluster_std, "cluster_std", len(center_array), min_value=0
    ).astype(dtype)

    draw_page = partial(_draw_blobs_page, sizes, shuffle, center_array, deviations)
    shape = int(sizes.sum()), center_array.shape[1]
    X, y = create_random_table(draw_page, rng, shape, dtype, np.empty(0, np.int64), chunks)
    return (X, y, center_array.copy()) if return_centers else (X, y)


def _draw_classification_page(
    rng: np.random.Generator,
    rows: range,
    X: NDArray,
    *,
    sizes: NDArray,
    shuffle: bool,
    n_classes: int,
    flip_y: float,
    centroids: NDArray,
    distortions: NDArray,
    redundancy: NDArray,
    sources: NDArray,
    columns: NDArray,
    shift: NDArray,
    scale: NDArray,
) -> NDArray:
    """Fill X, and return the labels.

    `centroids` and `distortions` have a vector and a square matrix for each cluster. `redundancy`
    maps the informative features to the redundant ones. Column `columns[j]` of X is a copy of the
    informative or redundant feature `sources[j]`.
    """
    clusters = _assign_clusters(sizes, shuffle, rng, rows)
    rng.standard_normal(out=X, dtype=X.dtype)
    informative = X[:, columns[: centroids.shape[1]]]
    for cluster in np.flatnonzero(np.bincount(clusters)):
        members = np.flatnonzero(clusters == cluster)
        informative[members] = informative[members] @ distortions[cluster] + centroids[cluster]
    useful = np.hstack([informative, informative @ redundancy])
    X[:, columns] = useful[:, sources]
    if shift.any() or (scale != 1).any():
        X += shift
        X *= scale

    y = clusters % n_classes
    flipped = rng.random(len(y)) < flip_y
    y[flipped] = rng.integers(n_classes, size=flipped.sum())
    return y


def _get_class_proportions(weights: ArrayLike | None, n_classes: int) -> NDArray:
    if weights is None:
        return np.ones(n_classes)
    proportions = check_numbers(weights, "weights", min_value=0)
    if proportions.shape == (n_classes - 1,):
        proportions = np.append(proportions, max(0, 1 - proportions.sum()))
    if proportions.shape != (n_classes,) or not np.isclose(proportions.sum(), 1, atol=0.01):
        raise ValueError(
            f"weights must be {n_classes} proportions that sum to 1, or all but the last of them, "
            f"got {weights!r}."
        )
    return proportions


def _draw_distinct_corners(rng: np.random.Generator, n_corners: int, n_dimensions: int) -> NDArray:
    """Return different corners of the cube [-1, 1] ** n_dimensions."""
    if n_corners > 2**n_dimensions:
        raise ValueError(
            f"n_classes * n_clusters_per_class is {n_corners}, but n_informative={n_dimensions} "
            f"gives only {2**n_dimensions} corners. Increase n_informative."
        )
    # The bits of different integers make the corners distinct; the other coordinates are random.
    n_bits = min(n_dimensions, 62)
    codes = rng.choice(2**n_bits, n_corners, replace=False)
    bits = rng.integers(2, size=(n_corners, n_dimensions))
    bits[:, :n_bits] = (codes[:, np.newaxis] >> np.arange(n_bits)) & 1
    return 2.0 * bits - 1


def make_classification(
    n_samples: int = 100,
    n_features: int = 20,
    *,
    n_informative: int = 2,
    n_redundant: int = 2,
    n_repeated: int = 0,
    n_classes: int = 2,
    n_clusters_per_class: int = 2,
    weights: ArrayLike | None = None,
    flip_y: float = 0.01,
    class_sep: float = 1.0,
    hypercube: bool = True,
    shift: ArrayLike | None = 0.0,
    scale: ArrayLike | None = 1.0,
    shuffle: bool = True,
    random_state: Seed = None,
    chunks: Chunks = "auto",
    dtype: DTypeLike = np.float64,
) -> tuple[Any, Any]:
    """Generate a lazy classification problem, each class a few Gaussian clusters.

    The design is that of Guyon's Madelon data.

    Parameters
    ----------
    n_samples, n_features : int
        The shape of X. Features beyond the next three kinds are standard normal noise.
    n_informative : int
        The dimensions in which the clusters lie. Each cluster has its own random covariance.
    n_redundant : int
        Features that are random linear combinations of the informative ones.
    n_repeated : int
        Copies of informative or redundant features.
    n_classes, n_clusters_per_class : int
        Their product may be at most ``2 ** n_informative``.
    weights : array of shape (n_classes,) or (n_classes - 1,), optional
        The classes' proportions, which sum to 1; the last may be omitted. Equal by default.
    flip_y : float
        The probability that a row's label is replaced by a random one.
    class_sep : float
        Half the side of the hypercube at whose corners the clusters lie.
    hypercube : bool
        If false, shrink the corners by random factors, to those of an irregular polytope.
    shift : float, array of shape (n_features,) or None
        Added to the columns. None draws from [-class_sep, class_sep).
    scale : float, array of shape (n_features,) or None
        Multiplies the columns, after the shift. None draws from [1, 100).
    shuffle : bool
        Mix the rows and the columns. Otherwise each cluster is contiguous, and the columns
        are the informative, the redundant, the repeated and the noise, in that order.
    random_state, chunks
        As for `make_blobs`.
    dtype : {float64, float32}
        The type of X.

    Returns
    -------
    X : dask.array.Array of shape (n_samples, n_features)
    y : dask.array.Array of shape (n_samples,)
        The class of each row, as int64.

    Examples
    --------
    >>> from dmlstats.datasets import make_classification
    >>> X, y = make_classification(1000, weights=[0.9], flip_y=0, chunks=250, random_state=0)
    >>> int(y.sum())
    100
    """
    shape = n_samples, n_features = (
        check_integer(n_samples, "n_samples"),
        check_integer(n_features, "n_features"),
    )
    n_informative = check_integer(n_informative, "n_informative")
    n_originals = n_informative + check_integer(n_redundant, "n_redundant", min_value=0)
    n_useful = n_originals + check_integer(n_repeated, "n_repeated", min_value=0)
    if n_useful > n_features:
        raise ValueError(
            f"n_informative + n_redundant + n_repeated is {n_useful}, "
            f"more than n_features={n_features}."
        )
    n_clusters = check_integer(n_classes, "n_classes") * check_integer(
        n_clusters_per_class, "n_clusters_per_class"
    )
    proportions = np.tile(_get_class_proportions(weights, n_classes), n_clusters_per_class)
    class_sep = check_number(class_sep, "class_sep", min_value=0)
    dtype = _check_float_dtype(dtype)
    rng = create_rng(random_state)

    centroids = class_sep * _draw_distinct_corners(rng, n_clusters, n_informative)
    if not hypercube:
        centroids *= np.outer(rng.random(n_clusters), rng.random(n_informative))
    if shift is None:
        shift = rng.uniform(-class_sep, class_sep, n_features)
    if scale is None:
        scale = rng.uniform(1, 100, n_features)
    draw_page = partial(
        _draw_classification_page,
        sizes=_apportion_rows(n_samples, proportions),
        shuffle=shuffle,
        n_classes=n_classes,
        flip_y=check_number(flip_y, "flip_y", min_value=0, max_value=1),
        centroids=centroids.astype(dtype),
        distortions=rng.uniform(-1, 1, (n_clusters, n_informative, n_informative)).astype(dtype),
        redundancy=rng.uniform(-1, 1, (n_informative, n_redundant)).astype(dtype),
        sources=np.append(np.arange(n_originals), rng.integers(n_originals, size=n_repeated)),
        columns=(rng.permutation(n_features) if shuffle else np.arange(n_features))[:n_useful],
        shift=_broadcast_parameter(shift, "shift", n_features).astype(dtype),
        scale=_broadcast_parameter(scale, "scale", n_features).astype(dtype),
    )
    return create_random_table(draw_page, rng, shape, dtype, np.empty(0, np.int64), chunks)


def _draw_regression_page(
    mixing: NDArray | None,
    coef: NDArray,
    bias: float,
    noise: float,
    rng: np.random.Generator,
    rows: range,
    X: NDArray,
) -> NDArray:
    """Fill X, and return the targets. `mixing`, if any, correlates the features."""
    rng.standard_normal(out=X, dtype=X.dtype)
    if mixing is not None:
        X[:] = X[:, : len(mixing)] @ mixing
    y = X @ coef + bias
    if noise:
        y += noise * rng.standard_normal(y.shape, dtype=X.dtype)
    return y


def _draw_low_rank_mixing(
    rng: np.random.Generator, shape: tuple[int, int], effective_rank: int, tail_strength: float
) -> NDArray:
    """Return the matrix that gives standard normal rows a bell-shaped spectrum with a tail."""
    n_samples, n_features = shape
    index = np.arange(min(shape)) / effective_rank
    values = (1 - tail_strength) * np.exp(-(index**2)) + tail_strength * np.exp(-0.1 * index)
    directions, _ = np.linalg.qr(rng.standard_normal((n_features, len(values))))
    return (directions * values).T / np.sqrt(n_samples)


def make_regression(
    n_samples: int = 100,
    n_features: int = 100,
    *,
    n_informative: int = 10,
    n_targets: int = 1,
    bias: float = 0.0,
    effective_rank: int | None = None,
    tail_strength: float = 0.5,
    noise: float = 0.0,
    shuffle: bool = True,
    coef: bool = False,
    random_state: Seed = None,
    chunks: Chunks = "auto",
    dtype: DTypeLike = np.float64,
) -> tuple[Any, ...]:
    """Generate a lazy regression problem: normal features and a noisy linear target.

    Parameters
    ----------
    n_samples, n_features : int
        The shape of X.
    n_informative : int
        How many features have a coefficient, drawn from [0, 100). At most `n_features` do.
    n_targets : int
        The columns of y. With 1, y is a vector.
    bias : float
        The intercept.
    effective_rank : int, optional
        Correlate the features, so that about this many directions hold most of the variance and
        the largest singular value of X is near 1. By default they are independent, of variance 1.
    tail_strength : float
        With `effective_rank`, the weight, from 0 to 1, of the slowly decaying singular values.
    noise : float
        The standard deviation of the noise in y.
    shuffle : bool
        Scatter the informative features among the columns. Otherwise they come first.
    coef : bool
        Also return the true coefficients.
    random_state, chunks
        As for `make_blobs`.
    dtype : {float64, float32}
        The type of X, y and the coefficients.

    Returns
    -------
    X : dask.array.Array of shape (n_samples, n_features)
    y : dask.array.Array of shape (n_samples,) or (n_samples, n_targets)
    coef : numpy.ndarray of shape (n_features,) or (n_features, n_targets)
        Only with ``coef=True``.

    Examples
    --------
    >>> from dmlstats.datasets import make_regression
    >>> X, y = make_regression(250_000_000, 100, dtype="float32", chunks=250_000, random_state=0)
    >>> X.nbytes / 1e9, X.npartitions
    (100.0, 1000)
    """
    shape = n_samples, n_features = (
        check_integer(n_samples, "n_samples"),
        check_integer(n_features, "n_features"),
    )
    n_informative = min(check_integer(n_informative, "n_informative", min_value=0), n_features)
    target_shape = () if check_integer(n_targets, "n_targets") == 1 else (n_targets,)
    bias, noise = check_number(bias, "bias"), check_number(noise, "noise", min_value=0)
    tail_strength = check_number(tail_strength, "tail_strength", min_value=0, max_value=1)
    dtype = _check_float_dtype(dtype)
    rng = create_rng(random_state)

    coefficients = np.zeros((n_features, *target_shape), dtype)
    coefficients[:n_informative] = rng.uniform(0, 100, (n_informative, *target_shape))
    if shuffle:
        rng.shuffle(coefficients)
    mixing = None
    if effective_rank is not None:
        effective_rank = check_integer(effective_rank, "effective_rank")
        mixing = _draw_low_rank_mixing(rng, shape, effective_rank, tail_strength).astype(dtype)

    draw_page = partial(_draw_regression_page, mixing, coefficients, bias, noise)
    X, y = create_random_table(
        draw_page, rng, shape, dtype, np.empty((0, *target_shape), dtype), chunks
    )
    return (X, y, coefficients.copy()) if coef else (X, y)
