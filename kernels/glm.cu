// Instances: sum_glm<float> sum_glm<double> sum_multinomial<1> sum_multinomial<2> compute_slopes
// Headers: projection.cuh

// The losses of generalized linear models. The table `outcomes` has the target, the offset and the
// weights. All that follows a score is in float64. `curvatures` is null or [score][row].

enum Kind { BINOMIAL, MULTINOMIAL, LOG_LINK, IDENTITY_LINK };

struct Loss {
    double power;
    int kind;
    int is_observed;
};

// One row's terms, for a weight of 1.
struct Terms {
    double loss, squares, slope, curvature;
};

struct Outcome {
    double target, offset, weight;

    INLINE Outcome(const Table& outcomes, int64 row) {
        target = load_value(outcomes.columns[0], row, outcomes.row_count);
        offset = outcomes.column_count > 1
            ? load_value(outcomes.columns[1], row, outcomes.row_count)
            : 0;
        weight = outcomes.has_weights ? load_value(outcomes.columns[4], row, outcomes.row_count)
                                      : row < outcomes.row_count;
    }
};

INLINE void prefetch_outcome(const Table& outcomes, int64 row) {
    if (row >= outcomes.row_count) return;
    prefetch_value(outcomes.columns[0], row);
    prefetch_value(outcomes.columns[1], row);
    prefetch_value(outcomes.columns[4], row);
}

// Products of two results neither overflow nor underflow.
INLINE double compute_clipped_exp(double x) { return exp(x > 300 ? 300.0 : x < -300 ? -300.0 : x); }

// With the score as log mu, the slope is mu^(2 - power) - y mu^(1 - power).
INLINE Terms compute_tweedie_terms(double power, bool is_observed, double y, double score) {
    const double first = power == 2 ? 1 : compute_clipped_exp((2 - power) * score);
    const double second = power == 1 ? y : y * compute_clipped_exp((1 - power) * score);
    const double loss = (power == 2 ? score : first / (2 - power))
        - (power == 1 ? y * score : second / (1 - power));
    const double slope = first - second;
    if (is_observed) return {loss, 0, slope, (2 - power) * first + (power - 1) * second};
    return {loss, slope * slope / first, slope, first};
}

// For every kind with one score.
INLINE Terms compute_terms(const Loss& loss, double y, double score) {
    if (loss.kind == BINOMIAL) {
        const double sign = 1 - 2 * y, margin = sign * score;
        const double odds = compute_clipped_exp(-fabs(score)), larger = 1 / (1 + odds);
        const double slope = sign * larger * (margin > 0 ? 1 : odds);
        return {(margin > 0 ? margin : 0) + log1p(odds), 0, slope, larger * larger * odds};
    }
    if (loss.kind == LOG_LINK) return compute_tweedie_terms(loss.power, loss.is_observed, y, score);
    const double error = score - y;
    if (loss.power == 0) return {error * error / 2, error * error, error, 1};
    if (!(score > 1e-300)) return {get_infinity(), 0, 0, 0};
    const Terms terms = compute_tweedie_terms(loss.power, false, y, log(score));
    return {terms.loss, terms.squares, terms.slope / score, terms.curvature / (score * score)};
}

// Add a row's loss and squares to `sums`, store its curvature, and return its slope.
INLINE double finish_row(
    const Table& outcomes, int64 row, const Loss& loss, double score, double* curvatures,
    double* sums
) {
    const Outcome outcome(outcomes, row);
    Terms terms = compute_terms(loss, outcome.target, score + outcome.offset);
    if (outcome.weight == 0) terms = {};
    sums[0] += outcome.weight * terms.loss;
    sums[1] += outcome.weight * terms.squares;
    if (curvatures) curvatures[row] = outcome.weight * terms.curvature;
    return outcome.weight * terms.slope;
}

// Replace a row's scores[k * pitch] by its slopes, store its curvatures, and return its loss.
INLINE double finish_multinomial_row(
    const Table& outcomes, int64 row, double* scores, int64 pitch, int score_count,
    double* curvatures
) {
    const Outcome outcome(outcomes, row);
    const int label = int(outcome.target);
    // The wrong classes' mass is summed separately, since `probability - 1` would lose its digits.
    double max_score = scores[0], mass = 0, wrong_mass = 0;
    for (int k = 1; k < score_count; ++k) max_score = fmax(max_score, scores[k * pitch]);
    const double label_gap = max_score - scores[label * pitch];
    for (int k = 0; k < score_count; ++k) {
        const double exponential = scores[k * pitch] =
            compute_clipped_exp(scores[k * pitch] - max_score);
        mass += exponential;
        if (k != label) wrong_mass += exponential;
    }
    const double inverse = 1 / mass, root = curvatures ? sqrt(outcome.weight) : 0;
    for (int k = 0; k < score_count; ++k) {
        const double probability = scores[k * pitch] * inverse;
        scores[k * pitch] = outcome.weight * (k == label ? -wrong_mass * inverse : probability);
        if (curvatures && row < outcomes.row_count)
            curvatures[k * outcomes.row_count + row] = root * probability;
    }
    return outcome.weight * (label_gap + log(mass));
}

// Sum each of `segment_count` segments of `length` slots into out[segment * step], in a fixed
// order.
INLINE void sum_segments(
    double value, int slot, int segment_count, int length, double* out, int step
) {
    __shared__ double slots[THREADS];
    if (slot >= 0) slots[slot] = value;
    __syncthreads();
    if (int(threadIdx.x) < segment_count) {
        double total = 0;
        for (int i = 0; i < length; ++i) total += slots[threadIdx.x * length + i];
        out[threadIdx.x * step] = total;
    }
    __syncthreads();
}

// The loss and gradient of a model with one score, in one read of a table of at most THREADS quads.
// Block x takes every gridDim.x-th tile of rows, and writes the loss, the squares, the gradient and
// the sum of the slopes to partials[x][column_count + 3].
//
// A thread keeps a few patches of one quad in registers while the block adds up the rows' scores
// and turns them into slopes. Meanwhile the next tile is on its way to the L2 cache.
template <class T>
KERNEL sum_glm(
    const Table table, const double* __restrict__ terms, const Table outcomes, const Loss loss,
    double* __restrict__ curvatures, double* __restrict__ partials
) {
    constexpr int PATCHES = 12 / sizeof(T);  // More would spill beside the float64 terms.
    __shared__ T partial_scores[6 * PATCHES * THREADS], slopes[4 * PATCHES * THREADS];
    const int quad_count = table.quad_count, depth = THREADS / quad_count;
    const int tile_rows = 4 * depth * PATCHES;
    const int pitch = quad_count | 1;  // Odd, so that the rows of a warp are in different banks.
    const PatchIndex index(threadIdx.x, quad_count, table.row_major_quads, depth);
    const bool is_active = index.quad < quad_count;
    const QuadLoader<T> loader(table, index.quad);
    T factors[4];
    EACH(j, 4)
        factors[j] = 4 * index.quad + j < table.column_count ? T(terms[4 * index.quad + j]) : 0;

    double gradient[4] = {}, sums[3] = {};
    const int64 step = int64(gridDim.x) * tile_rows;
    for (int64 first_row = int64(blockIdx.x) * tile_rows; first_row < table.row_count;
         first_row += step) {
        T patches[PATCHES][4][4];
        if (is_active) {
            EACH(i, PATCHES) loader.load(first_row + 4 * depth * i + index.row, patches[i]);
            NO_UNROLL
            for (int i = 0; i < PATCHES; ++i)
                loader.prefetch_patch(first_row + step + 4 * depth * i + index.row);
            EACH(i, PATCHES)
                EACH(r, 4) {
                    T score = 0;
                    EACH(j, 4) score += patches[i][r][j] * factors[j];
                    partial_scores[(4 * depth * i + index.row + r) * pitch + index.quad] = score;
                }
        }
        __syncthreads();
        for (int r = threadIdx.x; r < tile_rows; r += THREADS) {
            double slope = 0;
            if (first_row + r < table.row_count) {
                prefetch_outcome(outcomes, first_row + step + r);
                T score = 0;
                for (int quad = 0; quad < quad_count; ++quad)
                    score += partial_scores[r * pitch + quad];
                slope = finish_row(
                    outcomes, first_row + r, loss, score + terms[table.column_count], curvatures,
                    sums
                );
            }
            sums[2] += slope;
            slopes[r] = T(slope);
        }
        __syncthreads();
        if (is_active) {
            T products[4] = {};
            EACH(i, PATCHES)
                EACH(r, 4) {
                    const T slope = slopes[4 * depth * i + index.row + r];
                    EACH(j, 4) products[j] += slope * patches[i][r][j];
                }
            EACH(j, 4) gradient[j] += products[j];
        }
    }

    double* out = partials + int64(blockIdx.x) * (table.column_count + 3);
    const int slot = is_active ? index.quad * depth + index.row / 4 : -1;
    EACH(j, 4)
        sum_segments(gradient[j], slot, (table.column_count + 3 - j) / 4, depth, out + 2 + j, 4);
    EACH(j, 3)
        sum_segments(
            sums[j], threadIdx.x, 1, THREADS, out + (j < 2 ? j : table.column_count + 2), 0
        );
}

// The multinomial loss and gradient for up to 8 * TILES classes and 128 / TILES columns, in one
// read of memory: a warp loads its rows a second time from the cache, transposed. `terms` is as for
// `project_rows`. Each warp writes the loss, 0, and [class][column_count + 1] to its row of
// `partials`.
template <int TILES>
__global__ void __launch_bounds__(32 * BLOCK_WARPS, 3) sum_multinomial(
    const Table table, const double* __restrict__ terms, int score_count, const Table outcomes,
    double* __restrict__ curvatures, double* __restrict__ partials
) {
    constexpr int STRIPS = 4 / TILES;
    alignas(16) __shared__ double memory[BLOCK_WARPS][8 * TILES * SCORE_PITCH];
    double* scores = memory[threadIdx.x / 32];
    const double* bias = terms + table.quad_count * 32 * TILES;
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    StripSums<TILES> strips[STRIPS];
    double loss = 0, slope_sums[TILES] = {};
    for (int64 first_row = get_first_warp_row(); first_row < table.row_count;
         first_row += get_warp_row_step()) {
        prefetch_outcome(outcomes, first_row + lane);
        project_warp_rows<TILES>(table, first_row, terms, scores);
        for (int k = 0; k < score_count; ++k) scores[k * SCORE_PITCH + lane] += bias[k];
        loss += finish_multinomial_row(
            outcomes, first_row + lane, scores + lane, SCORE_PITCH, score_count, curvatures
        );
        __syncwarp();
        NO_UNROLL
        for (int item = 0; item < 2 * STRIPS && item / 2 * 8 < table.quad_count; ++item) {
            const int quad = item / 2 * 8 + g, row = item % 2 * 16 + 4 * t;
            double patch[4][4] = {}, slopes[TILES][4];
            if (quad < table.quad_count)
                QuadLoader<double>(table, quad).load(first_row + row, patch);
            EACH(n, TILES) read_vectors<4>(scores + (8 * n + g) * SCORE_PITCH + row, slopes[n]);
            if (item < 2)
                EACH(n, TILES)
                    EACH(r, 4) slope_sums[n] += slopes[n][r];
            EACH(s, STRIPS)
                if (s == item / 2) strips[s].add(patch, slopes);
        }
        __syncwarp();
    }

    const int column_count = table.column_count;
    double* out = partials
        + (int64(blockIdx.x) * BLOCK_WARPS + threadIdx.x / 32)
            * (2 + score_count * (column_count + 1));
    EACH(s, STRIPS)
        strips[s].store(out + 2 + 32 * s, column_count + 1, score_count, column_count - 32 * s);
    EACH(n, TILES) {
        EACH(i, 2) slope_sums[n] += __shfl_xor_sync(ALL_LANES, slope_sums[n], 1 << i);
        if (t == 0 && 8 * n + g < score_count)
            out[2 + (8 * n + g) * (column_count + 1) + column_count] = slope_sums[n];
    }
    EACH(i, 5) loss += __shfl_xor_sync(ALL_LANES, loss, 1 << i);
    if (lane == 0) out[0] = loss, out[1] = 0;
}

// Replace scores[score_count][row_count] by the slopes, with a thread for each row. Block x writes
// its loss and squares to partials[x][2].
KERNEL compute_slopes(
    double* __restrict__ scores, int score_count, const Table outcomes, const Loss loss,
    double* __restrict__ curvatures, double* __restrict__ partials
) {
    double sums[2] = {};
    const int64 step = int64(gridDim.x) * THREADS;
    for (int64 row = int64(blockIdx.x) * THREADS + threadIdx.x; row < outcomes.row_count;
         row += step) {
        if (loss.kind == MULTINOMIAL) {
            sums[0] += finish_multinomial_row(
                outcomes, row, scores + row, outcomes.row_count, score_count, curvatures
            );
        } else {
            scores[row] = finish_row(outcomes, row, loss, scores[row], curvatures, sums);
        }
    }
    EACH(j, 2) sum_segments(sums[j], threadIdx.x, 1, THREADS, partials + 2 * blockIdx.x + j, 0);
}
