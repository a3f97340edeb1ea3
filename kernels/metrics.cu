// Instances: sum_errors<false> sum_errors<true> count_matches sum_log_probabilities
// Headers: batch.cuh

// The sums behind metrics, in float64. Blocks leave partial sums, to be added in a fixed order.

// Leave in each of the first `lane_count` threads the sums of every `lane_count`-th thread from it
// on. `lane_count` is a power of two.
template <int COUNT>
INLINE void sum_over_block(double (&sums)[COUNT], int lane_count) {
    __shared__ double by_thread[COUNT][THREADS];
    for (int half = THREADS / 2; half >= lane_count; half /= 2) {
        if (threadIdx.x >= half)
            EACH(k, COUNT) by_thread[k][threadIdx.x] = sums[k];
        __syncthreads();
        if (threadIdx.x < half)
            EACH(k, COUNT) sums[k] += by_thread[k][threadIdx.x + half];
        __syncthreads();
    }
}

// The table holds some predictions and then as many targets. For each pair, write to
// partials[blockIdx.y][sum][pair] the weighted sum of the squared or absolute errors, and with
// d = target - shifts[pair] the sums of w, w d and w d^2.
//
// Block x takes `lane_count` pairs, a power of two. Adjacent threads run across them, and then
// down.
template <bool IS_WEIGHTED>
KERNEL sum_errors(
    const Table table, const double* __restrict__ shifts, bool is_squared, int lane_count,
    double* __restrict__ partials
) {
    // Rows that a thread loads at once. Two float32 columns keep 48 KiB a multiprocessor in flight.
    constexpr int N = IS_WEIGHTED ? 8 : 12;
    const int pair_count = table.column_count / 2,
              pair = blockIdx.x * lane_count + threadIdx.x % lane_count;
    const int depth = THREADS / lane_count;
    double sums[4] = {};
    if (pair < pair_count) {
        const Column predicted = table.columns[pair], target = table.columns[pair_count + pair];
        const Column weight_source =
            IS_WEIGHTED ? table.columns[4 * table.quad_count] : Column{nullptr, 0, ONE};
        const double shift = shifts ? shifts[pair] : 0;
        const int64 step = int64(gridDim.y) * depth * N;
        for (int64 row = blockIdx.y * depth * N + threadIdx.x / lane_count; row < table.row_count;
             row += step) {
            const Batch<N> predicted_batch(predicted, row, depth, table.row_count);
            const Batch<N> target_batch(target, row, depth, table.row_count);
            double errors[N], targets[N], weights[N];
            predicted_batch.decode(errors), target_batch.decode(targets);
            load_row_weights(weight_source, row, depth, table.row_count, weights);
            EACH(r, N) {
                const double error = errors[r] - targets[r], distance = targets[r] - shift;
                const double term = weights[r] * distance;
                sums[0] += weights[r] * (is_squared ? error * error : fabs(error));
                sums[1] += weights[r], sums[2] += term, sums[3] += term * distance;
            }
        }
    }
    sum_over_block(sums, lane_count);
    if (threadIdx.x < lane_count && pair < pair_count) {
        EACH(k, 4) partials[(int64(blockIdx.y) * 4 + k) * pair_count + pair] = sums[k];
    }
}

// Write to partials[block] the weight of the block's rows in which two integer columns are equal.
KERNEL count_matches(
    const Column first, const Column second, const Column weight_source, int64 row_count,
    double* __restrict__ partials
) {
    constexpr int N = 12;
    // A uint64 from 2^63 on is decoded as a negative number, which it does not equal.
    const bool negatives_match = (first.code == U64) == (second.code == U64);
    double sums[1] = {};
    const int64 step = int64(gridDim.x) * THREADS * N;
    for (int64 row = int64(blockIdx.x) * THREADS * N + threadIdx.x; row < row_count; row += step) {
        const Batch<N> first_batch(first, row, THREADS, row_count);
        const Batch<N> second_batch(second, row, THREADS, row_count);
        double weights[N];
        load_row_weights(weight_source, row, THREADS, row_count, weights);
        int64 a[N], b[N];
        first_batch.decode(a), second_batch.decode(b);
        EACH(r, N)
            if (a[r] == b[r] && (negatives_match || a[r] >= 0)) sums[0] += weights[r];
    }
    sum_over_block(sums, 1);
    if (threadIdx.x == 0) partials[blockIdx.x] = sums[0];
}

// The table holds probabilities, and `classes` the index of each row's column. A single column is
// that of class 1, whose complement is that of class 0. Write to partials[block] the weighted sum
// of the logarithms of the rows' probabilities, clipped to [epsilon, 1 - epsilon]; a count that is
// positive if any row does not sum to 1; and one that is positive if any value is outside [0, 1],
// or any class has no column.
//
// `lane_count` adjacent lanes, a power of two, share the columns of a row.
KERNEL sum_log_probabilities(
    const Table table, const Column classes, double epsilon, int lane_count,
    double* __restrict__ partials
) {
    constexpr int N = 8;
    const int depth = THREADS / lane_count, first_column = threadIdx.x % lane_count;
    const bool is_binary = table.column_count == 1;
    const double tolerance = sqrt(epsilon);
    bool is_unnormalized = false, is_invalid = false;
    double log_sum = 0;
    const int64 step = int64(gridDim.x) * depth * N;
    for (int64 first_row = blockIdx.x * depth * N; first_row < table.row_count; first_row += step) {
        const int64 row = first_row + threadIdx.x / lane_count;
        const Batch<N> class_batch(classes, row, depth, table.row_count);
        int64 row_classes[N];
        // A lane that does not have a row's class keeps 2 for it.
        double row_sums[N] = {}, selected[N];
        EACH(r, N) selected[r] = 2;
        for (int column = first_column; column < table.column_count; column += lane_count) {
            double values[N];
            Batch<N>(table.columns[column], row, depth, table.row_count).decode(values);
            class_batch.decode(row_classes);
            EACH(r, N) {
                is_invalid |= !(values[r] >= 0 && values[r] <= 1);
                row_sums[r] += values[r];
                if (is_binary) selected[r] = int(row_classes[r]) ? values[r] : 1 - values[r];
                else if (int(row_classes[r]) == column) selected[r] = values[r];
            }
        }
        for (int distance = 1; distance < lane_count; distance *= 2) {
            EACH(r, N) row_sums[r] += __shfl_xor_sync(ALL_LANES, row_sums[r], distance);
        }
        EACH(r, N) is_unnormalized |= !is_binary && fabs(row_sums[r] - 1) > tolerance;

        class_batch.decode(row_classes);
        EACH(r, N) is_invalid |= uint64(row_classes[r]) >= table.column_count + is_binary;

        double weights[N];
        load_row_weights(table.columns[4 * table.quad_count], row, depth, table.row_count, weights);
        EACH(r, N)
            selected[r] = selected[r] > 1 || weights[r] == 0
                ? 1
                : min(max(selected[r], epsilon), 1 - epsilon);
        if (table.has_weights) {
            EACH(r, N) log_sum += weights[r] * log(selected[r]);
        } else {
            // One logarithm serves N rows. The product's rounding errors matter only where it is
            // close to 1, and there they equal the errors of its logarithm.
            double product = 1;
            EACH(r, N) {
                const double rounded = product * selected[r];
                log_sum += fma(product, selected[r], -rounded), product = rounded;
            }
            log_sum += log(product);
        }
    }
    double sums[3] = {log_sum, double(is_unnormalized), double(is_invalid)};
    sum_over_block(sums, 1);
    if (threadIdx.x == 0)
        EACH(k, 3) partials[3 * blockIdx.x + k] = sums[k];
}
