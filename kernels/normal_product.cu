// Instances: multiply_transposed<1> multiply_transposed<2>
// Headers: projection.cuh

// (table - shift)' @ factors in float64. The factors are a second table, with the same rows and
// 8 * TILES columns, padding included.
//
// Block (x, y) takes strip y, of 32 columns, and each of its warps takes 16 rows at a time. They
// write to partials[x][warp][factor][column].
template <int TILES>
__global__ void __launch_bounds__(32 * BLOCK_WARPS, 4) multiply_transposed(
    const Table table, const Table factors, double* __restrict__ partials
) {
    const int g = threadIdx.x % 32 / 4, quad = 8 * blockIdx.y + g;
    const QuadLoader<double> loader(table, quad);
    const int64 step = get_warp_row_step() / 2;
    StripSums<TILES> strip;
    for (int64 first_row = get_first_warp_row() / 2; first_row < table.row_count;
         first_row += step) {
        const int64 row = first_row + threadIdx.x % 4 * 4;
        double patch[4][4] = {}, values[TILES][4];
        if (row + step < table.row_count)
            EACH(n, TILES) prefetch_value(factors.columns[8 * n + g], row + step);
        if (quad < table.quad_count) {
            loader.prefetch_patch(row + step);
            loader.load(row, patch);
        }
        EACH(n, TILES)
            load_column(factors.columns[8 * n + g], 0, row, 1, table.row_count, values[n]);
        strip.add(patch, values);
    }
    const int64 replica = blockIdx.x * BLOCK_WARPS + threadIdx.x / 32,
                column_count = table.column_count;
    double* out = partials + replica * factors.column_count * column_count + 32 * blockIdx.y;
    strip.store(out, column_count, factors.column_count, column_count - 32 * blockIdx.y);
}
