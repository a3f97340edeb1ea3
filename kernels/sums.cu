// Instances: reduce_columns<2,false> reduce_columns<4,true> reduce_columns<0,true> estimate_shift

// For each column, with d = value - shift, in float64: the sums of w d^k for k from 0 to DEGREE
// over the rows that have a value, and the sum of w over the NaNs. DEGREE 0 omits all sums.
// WITH_BOUNDS appends the minimum and the maximum. Rows of weight 0 are skipped.
//
// Block (x, y) takes window x, of `window_quads` quads, and every gridDim.y-th range of its rows. A
// thread keeps one quad's results in registers, so no barrier interrupts the loads.
//
// Each row of `table` may hold several consecutive rows of `source_column_count` columns. The
// results go to partials[y][column / source_column_count][field][column % source_column_count].
template <int DEGREE, bool WITH_BOUNDS>
KERNEL reduce_columns(
    const Table table, int window_quads, int source_column_count, const double* __restrict__ shifts,
    double* __restrict__ partials
) {
    constexpr int SUM_COUNT = DEGREE ? DEGREE + 2 : 0, FIELD_COUNT = SUM_COUNT + 2 * WITH_BOUNDS;
    __shared__ double by_thread[4][THREADS];
    __shared__ double missing[4][THREADS];  // NaNs are rare, and registers are not to spare.
    const int first_quad = blockIdx.x * window_quads, depth = THREADS / window_quads;
    const int quad_count = min(table.quad_count - first_quad, window_quads);
    const PatchIndex index(threadIdx.x, quad_count, table.row_major_quads - first_quad, depth);
    const bool is_active = index.quad < quad_count;

    double sums[DEGREE + 1][4] = {}, minimum[4], maximum[4], shift[4];
    EACH(j, 4) {
        minimum[j] = get_infinity(), maximum[j] = -get_infinity(), missing[j][threadIdx.x] = 0;
        shift[j] = DEGREE ? shifts[(4 * (first_quad + index.quad) + j) % source_column_count] : 0;
    }
    Table unshifted = table;
    unshifted.shift = nullptr;  // The compiler then drops the loader's subtraction.
    const QuadLoader<double> loader(unshifted, first_quad + index.quad);
    const int64 step = int64(gridDim.y) * 4 * depth;
    for (int64 row = blockIdx.y * 4 * depth + index.row; is_active && row < table.row_count;
         row += step) {
        loader.prefetch_patch(row + step);
        if (index.quad == 0) prefetch_weight(table, row + step);
        double patch[4][4], weights[4];
        load_weights(table, row, weights);
        loader.load(row, patch);
        EACH(r, 4)
            if (weights[r] > 0) {
                if constexpr (WITH_BOUNDS)
                    EACH(j, 4) {
                        if (patch[r][j] < minimum[j]) minimum[j] = patch[r][j];
                        if (patch[r][j] > maximum[j]) maximum[j] = patch[r][j];
                    }
                if constexpr (DEGREE > 0)
                    EACH(j, 4) {
                        const double difference = patch[r][j] - shift[j];
                        double term = weights[r];
                        if (isnan(difference)) {
                            missing[j][threadIdx.x] += term;
                        } else {
                            sums[0][j] += term;
                            EACH(k, DEGREE) sums[k + 1][j] += term * difference, term *= difference;
                        }
                    }
            }
    }

    EACH(field, FIELD_COUNT) {
        if (is_active)
            EACH(j, 4) {
                by_thread[j][index.quad * depth + index.row / 4] = field == SUM_COUNT ? minimum[j]
                    : field > SUM_COUNT                                               ? maximum[j]
                    : field <= DEGREE ? sums[field % (DEGREE + 1)][j]
                                      : missing[j][threadIdx.x];
            }
        __syncthreads();
        const int column = 4 * first_quad + threadIdx.x;
        if (int(threadIdx.x) < 4 * quad_count && column < table.column_count) {
            const double* values = by_thread[threadIdx.x % 4] + threadIdx.x / 4 * depth;
            double result = values[0];
            for (int i = 1; i < depth; ++i) {
                result = field < SUM_COUNT ? result + values[i]
                    : field == SUM_COUNT   ? fmin(result, values[i])
                                           : fmax(result, values[i]);
            }
            const int64 replica = blockIdx.y * (table.column_count / source_column_count)
                + column / source_column_count;
            partials
                [(replica * FIELD_COUNT + field) * source_column_count
                 + column % source_column_count] = result;
        }
        __syncthreads();
    }
}

// The median of the finite values in 32 evenly spaced rows, or 0, with one warp for each column.
KERNEL estimate_shift(const Table table, double* __restrict__ shift) {
    const int column = (blockIdx.x * THREADS + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (column >= table.column_count) return;
    const int64 row = lane * max(table.row_count / 32, 1LL);
    const double value = load_value(table.columns[column], row, table.row_count);
    const unsigned finite_lanes =
        __ballot_sync(ALL_LANES, row < table.row_count && isfinite(value));
    int rank = 0;
    for (int source = 0; source < 32; ++source) {
        const double other = __shfl_sync(ALL_LANES, value, source);
        rank +=
            (finite_lanes >> source & 1) && (other < value || (other == value && source < lane));
    }
    if (finite_lanes == 0) shift[column] = 0;
    else if (finite_lanes >> lane & 1 && rank == __popc(finite_lanes) / 2) shift[column] = value;
}
