"""Adam's update, fused into one loop."""

import numpy as np

from dmlstats.devices.cpu.codegen.jit import ordered_kernel


@ordered_kernel
def update_adam_state(
    parameters: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    mean_square: np.ndarray,
    beta1: float,
    beta2: float,
    step_size: float,
    square_correction: float,
    epsilon: float,
    shrinkage: float,
) -> None:
    """Update four flat arrays of one dtype in place. The arithmetic is float64."""
    for i in range(len(parameters)):
        derivative = np.float64(gradient[i])
        first_moment = beta1 * mean[i] + (1 - beta1) * derivative
        second_moment = beta2 * mean_square[i] + (1 - beta2) * derivative * derivative
        mean[i], mean_square[i] = first_moment, second_moment
        step = step_size * first_moment / (np.sqrt(second_moment * square_correction) + epsilon)
        parameters[i] = shrinkage * parameters[i] - step
