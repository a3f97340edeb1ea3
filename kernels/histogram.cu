// Instances: find_weight_bits sum_grid_weights<true> sum_grid_weights<false>
// Headers: fixed_point.cuh

constexpr int EXPONENT_BIAS = 2048;

// Raise bit_range[0] to EXPONENT_BIAS - e for the lowest bit 2^e that is set in any weight, and
// bit_range[1] to EXPONENT_BIAS + e for a power 2^e above all weights. Both start at 0.
KERNEL find_weight_bits(const Table table, int* __restrict__ bit_range) {
    int low = 0, high = 0;
    const int64 step = int64(gridDim.x) * THREADS * 4;
    for (int64 row = int64(blockIdx.x) * THREADS * 4 + threadIdx.x; row < table.row_count;
         row += step) {
        double weights[4];
        load_column(table.columns[0], 0, row, THREADS, table.row_count, weights);
        EACH(r, 4)
            if (weights[r] > 0) {
                const DoubleParts parts(weights[r]);
                const unsigned low_word = parts.mantissa, high_word = parts.mantissa >> 32;
                const int trailing_zeros = low_word ? __ffs(low_word) - 1 : __ffs(high_word) + 31;
                low = max(low, EXPONENT_BIAS - parts.exponent - trailing_zeros);
                high = max(high, EXPONENT_BIAS + parts.exponent + 53);
            }
    }
    EACH(level, 5) {
        low = max(low, __shfl_xor_sync(ALL_LANES, low, 1 << level));
        high = max(high, __shfl_xor_sync(ALL_LANES, high, 1 << level));
    }
    if (threadIdx.x % 32 == 0) atomicMax(bit_range, low), atomicMax(bit_range + 1, high);
}

struct GridAxis {
    double low, high, bin_width;
    int64 bin_count;

    INLINE bool contains(double value) const { return value >= low && value <= high; }
    INLINE int get_bin(double value) const {
        return min(int((value - low) / bin_width), int(bin_count) - 1);
    }
};

// Add each row's weight to sums[limb][cell], where the cells are those of a grid over two columns
// in C order, then one for rows outside it, and one for rows with a NaN. With IS_SHARED, a block
// accumulates in its own copy of `sums` in shared memory.
template <bool IS_SHARED>
KERNEL sum_grid_weights(
    const Table table, const GridAxis x_axis, const GridAxis y_axis, const FixedPointFormat format,
    unsigned* __restrict__ sums
) {
    constexpr int ROWS = 8;
    const int64 cell_count = x_axis.bin_count * y_axis.bin_count + 2;
    const int shared_count = IS_SHARED ? cell_count * format.limb_count : 0;
    unsigned* block_sums = IS_SHARED ? get_shared_memory<unsigned>() : sums;
    for (int i = threadIdx.x; i < shared_count; i += THREADS) block_sums[i] = 0;
    __syncthreads();

    const int64 step = int64(gridDim.x) * THREADS * ROWS;
    for (int64 row = int64(blockIdx.x) * THREADS * ROWS + threadIdx.x; row < table.row_count;
         row += step) {
        double x[ROWS], y[ROWS];
        load_column(table.columns[0], 0, row, THREADS, table.row_count, x);
        load_column(table.columns[1], 0, row, THREADS, table.row_count, y);
        EACH(r, ROWS)
            if (row + r * THREADS < table.row_count) {
                int64 cell = cell_count - 2 + (isnan(x[r]) || isnan(y[r]));
                if (x_axis.contains(x[r]) && y_axis.contains(y[r])) {
                    cell = x_axis.get_bin(x[r]) * y_axis.bin_count + y_axis.get_bin(y[r]);
                }
                if (table.has_weights) {
                    const Column& weights = table.columns[4 * table.quad_count];
                    const double weight =
                        *as_global<double>(weights.address + (row + r * THREADS) * weights.stride);
                    FixedPointWeight(weight, format).add_to(block_sums + cell, cell_count);
                } else if (IS_SHARED) {
                    atomicAdd(block_sums + cell, 1u);
                } else {
                    add_to_limbs(block_sums + cell, cell_count, 1);
                }
            }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < shared_count; i += THREADS)
        add_to_limbs(sums + i, cell_count, block_sums[i]);
}
