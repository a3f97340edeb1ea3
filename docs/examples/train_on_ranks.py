"""Train a small network on handwritten digits, with the rows distributed over worker processes.

Every rank holds the same weights and computes the gradient of its rows. One allreduce sums the
gradients, and every rank takes the same Adam step. So the result is that of a single process.
"""

import dask.array as da
import numpy as np
from distributed import Client

from dmlstats import opg
from dmlstats.datasets import load_digits
from dmlstats.devices import cpu_device

HIDDEN_UNIT_COUNT, CLASS_COUNT, STEP_COUNT = 32, 10, 100

Weights = dict[str, np.ndarray]


def initialize_weights(n_pixels: int, seed: int) -> Weights:
    rng = np.random.default_rng(seed)
    return {
        "hidden": rng.normal(0, np.sqrt(2 / n_pixels), (n_pixels, HIDDEN_UNIT_COUNT)),
        "hidden_bias": np.zeros(HIDDEN_UNIT_COUNT),
        "output": rng.normal(0, np.sqrt(1 / HIDDEN_UNIT_COUNT), (HIDDEN_UNIT_COUNT, CLASS_COUNT)),
        "output_bias": np.zeros(CLASS_COUNT),
    }


def forward(weights: Weights, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hidden units' activations, and each class's score."""
    hidden = np.maximum(images @ weights["hidden"] + weights["hidden_bias"], 0)
    return hidden, hidden @ weights["output"] + weights["output_bias"]


def compute_gradients(weights: Weights, images: np.ndarray, labels: np.ndarray) -> Weights:
    """Return the gradient of the cross-entropy, summed over the rows."""
    hidden, scores = forward(weights, images)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    output_error = odds / odds.sum(axis=1, keepdims=True) - (labels == np.arange(CLASS_COUNT))
    hidden_error = output_error @ weights["output"].T * (hidden > 0)
    return {
        "hidden": images.T @ hidden_error,
        "hidden_bias": hidden_error.sum(axis=0),
        "output": hidden.T @ output_error,
        "output_bias": output_error.sum(axis=0),
    }


def train(images: opg.Matrix, labels: opg.Matrix) -> Weights:
    """Run on every rank, and return the trained weights."""
    comm, (n_rows, n_pixels) = images.comm, images.shape
    batches = list(zip(images.parts, labels.parts, strict=True))
    weights = comm.broadcast(
        initialize_weights(n_pixels, seed=0) if comm.rank == 0 else None
    ).wait()
    moments = {name: (np.zeros_like(w), np.zeros_like(w)) for name, w in weights.items()}
    for step in range(1, STEP_COUNT + 1):
        local_gradients = {name: np.zeros_like(w) for name, w in weights.items()}
        for batch in batches:
            for name, gradient in compute_gradients(weights, *batch).items():
                local_gradients[name] += gradient / n_rows
        for name, gradient in comm.allreduce_gradients(local_gradients).wait().items():
            cpu_device().adam_step(
                weights[name], gradient, *moments[name], step, learning_rate=0.02, weight_decay=0.1
            )
    return weights


def train_and_test() -> tuple[Weights, float]:
    """Return the weights, and their accuracy on every fifth image, which training does not see."""
    pixels, labels = load_digits(return_X_y=True)
    images, held_out = pixels / 16, np.arange(len(labels)) % 5 == 0
    training_images = da.from_array(images[~held_out], chunks=(200, -1))
    weights = opg.run(train, training_images, labels[~held_out])[0]
    predicted = forward(weights, images[held_out])[1].argmax(axis=1)
    return weights, float(np.mean(predicted == labels[held_out]))


def main() -> None:
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, **loopback):
        print(f"Accuracy on held-out images: {train_and_test()[1]:.1%}")


if __name__ == "__main__":
    main()
