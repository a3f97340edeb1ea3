// Instances: pairwise_sums

// For each selected pair of columns, with d_ij = column i - shift[i][j]: the sums of w, w d_ij,
// w d_ij^2 and w d_ij d_ji over the rows where neither is NaN, in float64. The table is unshifted.
//
// Block (x, y) takes the two windows of 16 columns that window_pairs[x] names, the first not before
// the second, and every gridDim.y-th tile of rows. It writes to
// partials[y][4][column_count][column_count], which starts at zero. Sixteen columns give each
// thread one pair, and 112 rows of both windows and the weights give each thread one patch to load.
KERNEL pairwise_sums(
    const Table table, const int* __restrict__ window_pairs, const double* __restrict__ shift,
    const bool* __restrict__ pair_mask, double* __restrict__ partials
) {
    static_assert(THREADS == 16 * 16, "one thread for each pair");
    constexpr int TILE_QUADS = 9, DEPTH = THREADS / TILE_QUADS;
    // The spare values put the rows of adjacent patches in different banks.
    alignas(16) __shared__ double tile[4 * DEPTH][4 * TILE_QUADS + 2];

    const int* windows = window_pairs + 2 * int64(blockIdx.x);
    const PatchIndex index(
        threadIdx.x, TILE_QUADS, table.row_major_quads ? TILE_QUADS - 1 : 0, DEPTH
    );
    const int column_count = table.column_count, tile_i = threadIdx.x / 16,
              tile_j = threadIdx.x % 16;
    const int64 i = 16 * windows[0] + tile_i, j = 16 * windows[1] + tile_j;
    const int64 ij = i * column_count + j, ji = j * column_count + i;
    const bool is_active = i < column_count && j <= i && pair_mask[ij];
    const double shift_i = is_active ? shift[ij] : 0, shift_j = is_active ? shift[ji] : 0;
    double weight_sum = 0, sum_i = 0, sum_j = 0, squares_i = 0, squares_j = 0, product = 0;

    const int64 step = int64(gridDim.y) * 4 * DEPTH;
    for (int64 first_row = blockIdx.y * 4 * DEPTH; first_row < table.row_count; first_row += step) {
        if (index.quad < 8) {
            double patch[4][4];
            QuadLoader<double>(table, 4 * windows[index.quad / 4] + index.quad % 4)
                .load(first_row + index.row, patch);
            EACH(r, 4) write_vectors(patch[r], &tile[index.row + r][4 * index.quad]);
        } else if (index.quad == 8) {
            double weights[4];
            load_weights(table, first_row + index.row, weights);
            EACH(r, 4) tile[index.row + r][32] = weights[r];
        }
        __syncthreads();
        for (int r = 0; is_active && r < 4 * DEPTH; ++r) {
            const double a = tile[r][tile_i] - shift_i, b = tile[r][16 + tile_j] - shift_j;
            const double weight = tile[r][32];
            if (isnan(a) || isnan(b) || weight == 0) continue;
            weight_sum += weight;
            sum_i += weight * a;
            sum_j += weight * b;
            squares_i += weight * a * a;
            squares_j += weight * b * b;
            product += weight * a * b;
        }
        __syncthreads();
    }

    if (!is_active) return;
    const int64 plane = int64(column_count) * column_count;
    double* out = partials + blockIdx.y * 4 * plane;
    out[ij] = out[ji] = weight_sum;
    out[plane + ij] = sum_i;
    out[plane + ji] = sum_j;
    out[2 * plane + ij] = squares_i;
    out[2 * plane + ji] = squares_j;
    out[3 * plane + ij] = out[3 * plane + ji] = product;
}
