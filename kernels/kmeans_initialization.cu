// Instances: advance_seeding<float> advance_seeding<double>

constexpr int SEEDING_THREADS = 512, SEEDING_WARPS = SEEDING_THREADS / 32;

// Write each warp's sum of `value` to `warp_sums`, and return the block's.
INLINE double sum_block(double value, double* warp_sums) {
    EACH(i, 5) value += __shfl_xor_sync(ALL_LANES, value, 1 << i);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
    __syncthreads();
    value = threadIdx.x % 32 < SEEDING_WARPS ? warp_sums[threadIdx.x % 32] : 0;
    EACH(i, 5) value += __shfl_xor_sync(ALL_LANES, value, 1 << i);
    return value;
}

// Return which of `interval_count` consecutive intervals holds `position`, and make that relative
// to it.
INLINE int find_interval(const double* lengths, int interval_count, double& position) {
    int index = 0;
    while (index < interval_count - 1 && position >= lengths[index]) position -= lengths[index++];
    return index;
}

// Do what lies between two distance computations of greedy k-means++, with one block.
//
// After step 0, distances[trial][row] are those to the rows `trial_rows[trial]`. The trial that
// leaves the lowest inertia goes to center_rows[step - 1], and lowers `min_distances`. Then each of
// fractions[step][trial] draws a row by weight times `min_distances`, or in step 0 by weight, and
// copies it from rows[row][column_count] to candidates[trial][column_count]. Only the first trial
// of step 0 counts.
template <class T>
__global__ void __launch_bounds__(SEEDING_THREADS, 1) advance_seeding(
    int step, int step_count, int trial_count, int row_count, int column_count,
    const T* __restrict__ rows, const double* __restrict__ weights,
    const double* __restrict__ fractions, const T* __restrict__ distances, double* min_distances,
    double* scores, int* trial_rows, int* center_rows, T* candidates
) {
    __shared__ double warp_sums[SEEDING_WARPS], thread_sums[SEEDING_THREADS];
    int best_trial = 0;
    double best_inertia = get_infinity();
    for (int trial = 0; trial < trial_count && step > 1; ++trial) {
        double inertia = 0;
        _Pragma("unroll 4") for (int row = threadIdx.x; row < row_count; row += SEEDING_THREADS) {
            inertia += weights[row]
                * fmin(min_distances[row], double(distances[int64(trial) * row_count + row]));
        }
        inertia = sum_block(inertia, warp_sums);
        if (inertia < best_inertia) best_inertia = inertia, best_trial = trial;
    }
    if (step && threadIdx.x == 0) center_rows[step - 1] = trial_rows[best_trial];
    if (step == step_count) return;

    _Pragma("unroll 4") for (int row = threadIdx.x; row < row_count; row += SEEDING_THREADS) {
        min_distances[row] = step
            ? fmin(min_distances[row], double(distances[int64(best_trial) * row_count + row]))
            : get_infinity();
        scores[row] = weights[row] * (step ? min_distances[row] : 1);
    }
    __syncthreads();
    const int segment = (row_count + SEEDING_THREADS - 1) / SEEDING_THREADS;
    double sum = 0;
    const int segment_stop = min(int(threadIdx.x + 1) * segment, row_count);
    for (int row = threadIdx.x * segment; row < segment_stop; ++row) sum += scores[row];
    thread_sums[threadIdx.x] = sum;
    const double total = sum_block(sum, warp_sums);

    // A warp makes each draw, and all its lanes get the same row.
    for (int trial = threadIdx.x / 32; trial < trial_count; trial += SEEDING_WARPS) {
        double position = fractions[step * trial_count + trial] * total;
        const int first_thread = 32 * find_interval(warp_sums, SEEDING_WARPS, position);
        const int thread = first_thread + find_interval(thread_sums + first_thread, 32, position);
        const int first_row = min(thread * segment, row_count - 1);
        const int row = first_row
            + find_interval(scores + first_row, min(segment, row_count - first_row), position);
        if (threadIdx.x % 32 == 0) trial_rows[trial] = row;
        for (int column = threadIdx.x % 32; column < column_count; column += 32) {
            candidates[trial * column_count + column] = rows[int64(row) * column_count + column];
        }
    }
}
