// Centering of one block's sums, in one launch each instead of about ten array operations.
// Both follow the array code in `_summaries`, which runs on the host. A thread handles one element.
// Instances: center_sums center_products

// Write the mean's offset from the shift, and then the centered sum of squares, to
// `out[2][element_count]`.
KERNEL center_sums(
    const double* weight, const double* total, const double* squares, int64 element_count,
    double rounding_ratio, double* out
) {
    const int64 index = blockIdx.x * int64(THREADS) + threadIdx.x;
    if (index >= element_count) return;
    const double offset = weight[index] > 0 ? total[index] / weight[index] : 0.0;
    const double centered = squares[index] - total[index] * offset;
    out[index] = offset;
    out[element_count + index] = centered < rounding_ratio * squares[index] ? 0.0 : centered;
}

// Move a Gram matrix from the shift to the mean. Its rows are `row_stride` elements apart.
KERNEL center_products(
    const double* gram, int64 row_stride, const double* weight, const double* offset,
    const double* squares, int64 column_count, double* out
) {
    const int64 index = blockIdx.x * int64(THREADS) + threadIdx.x;
    if (index >= column_count * column_count) return;
    const int64 i = index / column_count, j = index % column_count;
    const double correction_i = sqrt(weight[i]) * offset[i];
    const double correction_j = sqrt(weight[j]) * offset[j];
    const double product = gram[i * row_stride + j] - correction_i * correction_j;
    out[index] = i == j ? squares[i] : product * (squares[i] != 0 && squares[j] != 0);
}
