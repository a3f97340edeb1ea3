// Instances: score_components
// Headers: projection.cuh

// out[k][row] = bias[k] - |(row - means[k]) @ factor k|^2 / 2, on the float64 tensor cores.
//
// A warp takes 32 rows, which stay in the L1 cache while it visits the components. A factor is
// stored as panels of 16 columns, each as `project_warp_rows` takes a matrix. The table has a
// multiple of 16 columns, so there are quad_count / 4 panels.
__global__ void __launch_bounds__(32 * BLOCK_WARPS, 4) score_components(
    const Table table, const double* __restrict__ means, const double* __restrict__ factors,
    const double* __restrict__ bias, int component_count, double* __restrict__ out
) {
    constexpr int TILES = 2, PANEL_WIDTH = 8 * TILES;
    alignas(16) __shared__ double memory[BLOCK_WARPS][PANEL_WIDTH * SCORE_PITCH];
    double* products = memory[threadIdx.x / 32];
    const int lane = threadIdx.x % 32, panel_count = table.quad_count / 4;
    const int64 panel_size = int64(table.quad_count) * 4 * PANEL_WIDTH;
    Table centered = table;
    for (int64 row = get_first_warp_row(); row < table.row_count; row += get_warp_row_step()) {
        for (int64 k = 0; k < component_count; ++k) {
            centered.shift = means + k * table.column_count;
            double squares = 0;
            for (int panel = 0; panel < panel_count; ++panel) {
                // The factor is upper triangular, so the later columns would meet only zeros.
                centered.quad_count = 4 * (panel + 1);
                const double* matrix = factors + (k * panel_count + panel) * panel_size;
                project_warp_rows<TILES>(centered, row, matrix, products);
                EACH(j, PANEL_WIDTH) {
                    const double product = products[j * SCORE_PITCH + lane];
                    squares += product * product;
                }
                __syncwarp();
            }
            if (row + lane < table.row_count)
                out[k * table.row_count + row + lane] = bias[k] - 0.5 * squares;
        }
    }
}
