// Products of 32 rows of a table with up to 32 vectors, by one warp on the float64 tensor cores.
// The order of a product's terms is free, so patches serve as fragments just as they are loaded,
// without shared memory or barriers.

constexpr int WARP_ROWS = 32, BLOCK_WARPS = 4;
// A warp's scores lie in shared memory as scores[output][SCORE_PITCH].
[[maybe_unused]] constexpr int SCORE_PITCH = WARP_ROWS + 2;

INLINE int64 get_first_warp_row() {
    return (int64(blockIdx.x) * BLOCK_WARPS + threadIdx.x / 32) * WARP_ROWS;
}
INLINE int64 get_warp_row_step() { return int64(gridDim.x) * BLOCK_WARPS * WARP_ROWS; }

// Call visit(quad, patch) on a warp's rows. Lane 4 g + t gets rows 4 g to 4 g + 3 of every fourth
// quad from t on. The table has a multiple of four quads.
template <class Visit>
INLINE void visit_patches(const Table& table, int64 first_row, Visit visit) {
    const int64 row = first_row + threadIdx.x % 32 / 4 * 4;
    NO_UNROLL
    for (int quad = threadIdx.x % 4; quad < table.quad_count; quad += 4) {
        const int prefetch_quad = quad + min(table.quad_count, 8);
        const bool wraps = prefetch_quad >= table.quad_count;
        QuadLoader<double>(table, prefetch_quad - wraps * table.quad_count)
            .prefetch_patch(row + wraps * get_warp_row_step());
        double patch[4][4];
        QuadLoader<double>(table, quad).load(row, patch);
        visit(quad, patch);
    }
}

// Write (table - shift) @ matrix to a warp's scores. The matrix is stored as [quad][8 * TILES][4].
template <int TILES>
INLINE void project_warp_rows(
    const Table& table, int64 first_row, const double* matrix, double* scores
) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    double sums[TILES][2][4] = {};
    visit_patches(table, first_row, [&](int quad, const double (&patch)[4][4]) {
        EACH(n, TILES) {
            double factors[4];
            read_vectors<4>(matrix + (int64(quad) * 8 * TILES + 8 * n + g) * 4, factors);
            EACH(h, 2)
                EACH(m, 2) {
                    const double *upper = patch[2 * m] + 2 * h, *lower = patch[2 * m + 1] + 2 * h;
                    multiply_fragments(
                        sums[n][m], {upper[0], lower[0], upper[1], lower[1]},
                        {factors[2 * h], factors[2 * h + 1]}
                    );
                }
        }
    });
    EACH(n, TILES)
        EACH(e, 2) {
            const double values[4] = {
                sums[n][0][e], sums[n][0][2 + e], sums[n][1][e], sums[n][1][2 + e]
            };
            write_vectors(values, scores + (8 * n + 2 * t + e) * SCORE_PITCH + 4 * g);
        }
    __syncwarp();
}

// A warp's sums of (table - shift)' @ factors for a strip of 8 quads and 8 * TILES factors.
template <int TILES>
struct StripSums {
    double sums[TILES][2][4] = {};

    // Add 16 rows. Lane 4 g + t has rows 4 t to 4 t + 3 of quad g, and of factors 8 n + g.
    INLINE void add(const double (&patch)[4][4], const double (&factors)[TILES][4]) {
        EACH(n, TILES)
            EACH(h, 2)
                EACH(m, 2) {
                    const double *first = patch[2 * h] + 2 * m, *second = patch[2 * h + 1] + 2 * m;
                    multiply_fragments(
                        sums[n][m], {first[0], first[1], second[0], second[1]},
                        {factors[n][2 * h], factors[n][2 * h + 1]}
                    );
                }
    }

    // Write out[factor][column] for the strip's first `column_count` columns.
    INLINE void store(double* out, int64 pitch, int factor_count, int column_count) const {
        EACH(n, TILES)
            EACH(m, 2)
                EACH(i, 4) {
                    const int factor = 8 * n + threadIdx.x % 4 * 2 + i % 2;
                    const int column = threadIdx.x % 32 / 4 * 4 + 2 * m + i / 2;
                    if (factor < factor_count && column < column_count)
                        out[factor * pitch + column] = sums[n][m][i];
                }
    }
};
