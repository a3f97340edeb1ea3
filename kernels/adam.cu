// Instances: adam_update<float> adam_update<double>

// Adam's update of four flat arrays of `element_count` values, in place and in float64 arithmetic.
// No value is used twice, so there is no tile: each thread has one value of each array in flight.
template <class T>
KERNEL adam_update(
    int64 element_count, T* parameters, const T* gradient, T* mean, T* mean_square, double beta1,
    double beta2, double step_size, double square_correction, double epsilon, double shrinkage
) {
    const int64 i = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= element_count) return;
    const double parameter = parameters[i], slope = gradient[i];
    const double first = beta1 * mean[i] + (1 - beta1) * slope;
    const double second = beta2 * mean_square[i] + (1 - beta2) * slope * slope;
    const double step = step_size * first / (sqrt(second * square_correction) + epsilon);
    mean[i] = T(first);
    mean_square[i] = T(second);
    parameters[i] = T(shrinkage * parameter - step);
}
