// Instances: scale_columns<float> scale_columns<double> measure_distances
// Instances: project_rows<1> project_rows<2> project_rows<4>
// Headers: projection.cuh

// Maps of each row. `*is_non_finite` is set, and never cleared, where the input may be invalid.

// Store the first `row_count` rows and `column_count` columns of a patch, as vectors if aligned.
template <class T>
INLINE void store_patch(
    const T (&patch)[4][4], int64 row_count, int column_count, T* out, int64 row_step,
    int64 column_step
) {
    const bool is_whole =
        row_count >= 4 && column_count >= 4 && reinterpret_cast<int64>(out) % 16 == 0;
    if (is_whole && column_step == 1 && row_step % Vector<T>::size == 0) {
        EACH(r, 4) write_vectors(patch[r], out + r * row_step);
    } else if (is_whole && row_step == 1 && column_step % Vector<T>::size == 0) {
        EACH(j, 4) {
            const T column[4] = {patch[0][j], patch[1][j], patch[2][j], patch[3][j]};
            write_vectors(column, out + j * column_step);
        }
    } else {
        EACH(r, 4)
            EACH(j, 4) {
                if (r < row_count && j < column_count)
                    out[r * row_step + j * column_step] = patch[r][j];
            }
    }
}

// out = sqrt(w) (table - shift) * factor + bias, computed in float64. terms[2][4 * quad_count]
// holds the factors and the biases, or is null for 1 and 0. Infinite inputs are flagged, and with
// `flags_nan` NaNs too. This also makes the shifted tiles that cuBLAS and cuSOLVER work on.
//
// Block (x, y) takes window x, of `window_quads` quads, and every gridDim.y-th range of its rows.
// No value is used twice, so its tile is one patch for each thread, in registers.
template <class T>
KERNEL scale_columns(
    const Table table, int window_quads, const double* __restrict__ terms, int output_count,
    T* __restrict__ out, int64 row_step, int64 column_step, bool flags_nan, bool* is_non_finite
) {
    const int first_quad = blockIdx.x * window_quads, depth = THREADS / window_quads;
    const int quad_count = min(table.quad_count - first_quad, window_quads);
    const PatchIndex index(threadIdx.x, quad_count, table.row_major_quads - first_quad, depth);
    if (index.quad >= quad_count) return;
    const int column = 4 * (first_quad + index.quad);
    const QuadLoader<double> loader(table, column / 4);
    double factor[4], bias[4];
    EACH(j, 4) {
        factor[j] = terms ? terms[column + j] : 1;
        bias[j] = terms ? terms[4 * table.quad_count + column + j] : 0;
    }

    bool is_flagged = false;
    const int64 step = int64(gridDim.y) * 4 * depth;
    for (int64 row = blockIdx.y * 4 * depth + index.row; row < table.row_count; row += step) {
        double patch[4][4];
        T results[4][4];
        loader.prefetch_patch(row + step);
        loader.load(row, patch);
        apply_root_weights(table, row, patch);
        EACH(r, 4)
            EACH(j, 4) {
                is_flagged |= flags_nan ? !isfinite(patch[r][j]) : isinf(patch[r][j]);
                results[r][j] = T(patch[r][j] * factor[j] + bias[j]);
            }
        T* corner = out + row * row_step + column * column_step;
        store_patch(
            results, table.row_count - row, output_count - column, corner, row_step, column_step
        );
    }
    if (is_flagged && is_non_finite) *is_non_finite = true;
}

// In the order of `ScoreOutput` in kernel_api/linalg.py.
enum ScoreOutput { SCORES, BEST_CLASS, PROBABILITIES, LOG_PROBABILITIES };

// Where the scores go. Value k of row r is element r * row_step + k * column_step of `address`.
struct ScoreTarget {
    char* address;
    int64 row_step, column_step;
    int code;  // F32, F64 or I64.
    int output;
    int score_count;
    int column_count;

    INLINE void store(int64 row, int column, double value) const {
        const int64 index = row * row_step + column * column_step;
        if (code == F32) reinterpret_cast<float*>(address)[index] = value;
        else if (code == F64) reinterpret_cast<double*>(address)[index] = value;
        else reinterpret_cast<int64*>(address)[index] = value;
    }
};

// Add the bias to a warp's scores, turn them into the target's output with a lane for each row, and
// store that in memory order. A single score is the log-odds of the second of two classes.
INLINE void write_scores(
    double* scores, const double* bias, const ScoreTarget& target, int64 first_row, int64 row_count,
    bool* is_non_finite
) {
    const int lane = threadIdx.x % 32;
    double* row = scores + lane;
    int score_count = target.score_count;
    for (int k = 0; k < score_count; ++k) {
        if (!isfinite(row[k * SCORE_PITCH])) *is_non_finite = true;
        row[k * SCORE_PITCH] += bias[k];
    }
    if (target.output != SCORES) {
        if (score_count == 1) row[SCORE_PITCH] = row[0], row[0] = 0, score_count = 2;
        int best = 0;
        double max_score = row[0], other_exp_sum = 0;
        for (int k = 1; k < score_count; ++k)
            if (row[k * SCORE_PITCH] > max_score) max_score = row[k * SCORE_PITCH], best = k;
        if (target.output == BEST_CLASS) {
            row[0] = best;
        } else {
            for (int k = 0; k < score_count; ++k) {
                const double gap = row[k * SCORE_PITCH] - max_score, exponential = exp(gap);
                if (k != best) other_exp_sum += exponential;
                row[k * SCORE_PITCH] = target.output == PROBABILITIES ? exponential : gap;
            }
            const double factor = target.output == PROBABILITIES ? 1 / (1 + other_exp_sum) : 1;
            const double offset = target.output == PROBABILITIES ? 0 : -log1p(other_exp_sum);
            for (int k = 0; k < score_count; ++k)
                row[k * SCORE_PITCH] = row[k * SCORE_PITCH] * factor + offset;
        }
    }
    __syncwarp();
    const unsigned column_count = target.column_count;
    const bool is_row_major = target.row_step > target.column_step;
    int r = is_row_major ? lane / column_count : lane, k = is_row_major ? lane % column_count : 0;
    const int r_step = is_row_major ? 32 / column_count : 0,
              k_step = is_row_major ? 32 % column_count : 1;
    for (unsigned i = 0; i < column_count; ++i) {
        if (first_row + r < row_count) target.store(first_row + r, k, scores[k * SCORE_PITCH + r]);
        r += r_step, k += k_step;
        if (k >= int(column_count)) k -= column_count, ++r;
    }
    __syncwarp();
}

// The scores are (table - shift) @ matrix + bias, for up to 8 * TILES outputs. `terms` holds the
// matrix, as `project_warp_rows` takes it, and then the bias. Even a zero factor passes a NaN on.
template <int TILES>
__global__ void __launch_bounds__(32 * BLOCK_WARPS, TILES < 4 ? 4 : 3) project_rows(
    const Table table, const double* __restrict__ terms, const ScoreTarget target,
    bool* is_non_finite
) {
    alignas(16) __shared__ double memory[BLOCK_WARPS][8 * TILES * SCORE_PITCH];
    double* scores = memory[threadIdx.x / 32];
    const double* bias = terms + int64(table.quad_count) * 32 * TILES;
    for (int64 row = get_first_warp_row(); row < table.row_count; row += get_warp_row_step()) {
        project_warp_rows<TILES>(table, row, terms, scores);
        write_scores(scores, bias, target, row, table.row_count, is_non_finite);
    }
}

// Score k is sign * sum over j of ((value - shift) * root[k][j] - center[k][j])^2 + bias[k], for up
// to 32 centers. `terms` holds (root, center) pairs as [quad / 4][k][column % 4][quad % 4], and
// then the bias. A warp's load of them is then 64 contiguous bytes, without bank conflicts.
__global__ void __launch_bounds__(32 * BLOCK_WARPS, 4) measure_distances(
    const Table table, const double* __restrict__ terms, double sign, const ScoreTarget target,
    bool* is_non_finite
) {
    __shared__ double memory[BLOCK_WARPS][32 * SCORE_PITCH];
    double* scores = memory[threadIdx.x / 32];
    const int lane = threadIdx.x % 32, score_count = target.score_count;
    const double* bias = terms + int64(table.quad_count) * score_count * 8;
    for (int64 row = get_first_warp_row(); row < table.row_count; row += get_warp_row_step()) {
        for (int k = 0; k < score_count; ++k) scores[k * SCORE_PITCH + lane] = 0;
        visit_patches(table, row, [&](int quad, const double (&patch)[4][4]) {
            _Pragma("unroll 2") for (int k = 0; k < score_count; ++k) {
                const double* pairs =
                    terms + (int64(quad / 4) * score_count + k) * 32 + lane % 4 * 2;
                double root_and_center[4][2], sums[4] = {};
                EACH(j, 4) read_vectors<2>(pairs + 8 * j, root_and_center[j]);
                EACH(r, 4)
                    EACH(j, 4) {
                        const double gap =
                            fma(patch[r][j], root_and_center[j][0], -root_and_center[j][1]);
                        sums[r] += gap * gap;
                    }
                // Four lanes have parts of the same four rows. Each ends up with one whole row.
                EACH(r, 2)
                    sums[r] = (lane & 2 ? sums[r + 2] : sums[r])
                        + __shfl_xor_sync(ALL_LANES, lane & 2 ? sums[r] : sums[r + 2], 2);
                const double total = (lane & 1 ? sums[1] : sums[0])
                    + __shfl_xor_sync(ALL_LANES, lane & 1 ? sums[0] : sums[1], 1);
                scores[k * SCORE_PITCH + lane] += sign * total;
            }
        });
        write_scores(scores, bias, target, row, table.row_count, is_non_finite);
    }
}
