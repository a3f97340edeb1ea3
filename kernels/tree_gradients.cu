// Instances: normalize_scores compute_gradients sum_residual_digits
// Headers: tree_nodes.cuh

// The quantized gradients of the losses, and the digit sums that select a leaf's quantile.
// `TreeGrowthKernels` defines both.

enum Loss { SQUARED_ERROR, ABSOLUTE_ERROR, QUANTILE, POISSON, GAMMA, BINOMIAL, MULTINOMIAL };

constexpr double MAX_EXPONENT = 300;
constexpr int DIGIT_COUNT = 256;

struct Objective {
    int64 loss;
    double quantile;
    int64 sample_seed, sample_threshold;
};

// `weights` and `row_keys` may be null.
struct Shard {
    const double *scores, *targets, *weights;
    const bool* is_validation;
    const unsigned* row_keys;
    float* gradients;
    int64 row_count;
};

INLINE double exponentiate(double x) {
    return exp(x > MAX_EXPONENT ? MAX_EXPONENT : x < -MAX_EXPONENT ? -MAX_EXPONENT : x);
}

INLINE unsigned hash_key(unsigned key) {
    key = (key ^ key >> 16) * 0x85EBCA6B;
    key = (key ^ key >> 13) * 0xC2B2AE35;
    return key ^ key >> 16;
}

// Set normalizers[row] to the largest score, and the sum of the exponentials relative to it.
KERNEL normalize_scores(const Shard shard, int output_count, Vector<double>* normalizers) {
    const int64 row = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (row >= shard.row_count) return;
    double largest = -get_infinity(), total = 0;
    for (int k = 0; k < output_count; ++k)
        largest = fmax(largest, shard.scores[k * shard.row_count + row]);
    for (int k = 0; k < output_count; ++k)
        total += exponentiate(shard.scores[k * shard.row_count + row] - largest);
    normalizers[row] = {{largest, total}};
}

struct Derivatives {
    double gradient, hessian, loss;
};

INLINE Derivatives differentiate(const Objective& objective, double score, double y) {
    if (objective.loss == SQUARED_ERROR) return {score - y, 1, 0.5 * (score - y) * (score - y)};
    if (objective.loss <= QUANTILE) {
        const double gradient = objective.loss == QUANTILE ? (score > y) - objective.quantile
            : score > y                                    ? 1
                                                           : -1;
        return {gradient, 1, gradient * (score - y)};
    }
    const double power = exponentiate(
        objective.loss == POISSON     ? score
            : objective.loss == GAMMA ? -score
                                      : -fabs(score)
    );
    if (objective.loss == POISSON) return {power - y, power, power - y * score};
    if (objective.loss == GAMMA) return {1 - y * power, y * power, score + y * power};
    // The probabilities of the more and of the less likely class, without cancellation.
    const double larger = 1 / (1 + power), smaller = power * larger, sign = 1 - 2 * y;
    const bool is_wrong = score * sign > 0;
    return {
        sign * (is_wrong ? larger : smaller), larger * smaller,
        log(1 + power) + (is_wrong ? fabs(score) : 0)
    };
}

// Block (x, y) takes output y, and writes its channels of partials[x][channel][2]. The blocks of
// output 0 also write the last three channels.
KERNEL compute_gradients(
    const Shard shard, const Objective objective, const double* __restrict__ scales,
    const Vector<double>* __restrict__ normalizers, double* __restrict__ partials
) {
    __shared__ double warp_sums[THREADS / 32][10];
    const int output = blockIdx.y, loss_channel = 2 * gridDim.y;
    const auto get_channel = [&](int k) { return k < 2 ? 2 * output + k : loss_channel + k - 2; };
    double sums[5][2] = {};
    for (int64 row = int64(blockIdx.x) * THREADS + threadIdx.x; row < shard.row_count;
         row += int64(gridDim.x) * THREADS) {
        const int64 element = output * shard.row_count + row;
        const double score = shard.scores[element], y = shard.targets[row];
        const double weight = shard.weights ? shard.weights[row] : 1;
        const bool is_validation = shard.is_validation[row];
        const bool is_sampled = !is_validation && weight > 0
            && (!shard.row_keys
                || hash_key(shard.row_keys[row] ^ objective.sample_seed)
                    < objective.sample_threshold);
        Derivatives terms;
        if (objective.loss == MULTINOMIAL) {
            const double largest = normalizers[row].at[0], total = normalizers[row].at[1];
            const double probability = exponentiate(score - largest) / total;
            terms = {probability - (y == output), probability * (1 - probability), 0};
            if (output == 0)
                terms.loss = largest - shard.scores[int64(y) * shard.row_count + row] + log(total);
        } else {
            terms = differentiate(objective, score, y);
        }
        const double values[4] = {terms.gradient, terms.hessian, terms.loss, terms.loss};
        const bool is_used[4] = {is_sampled, is_sampled, !is_validation, is_validation};
        EACH(k, 4) {
            const double scaled =
                is_used[k] && weight > 0 ? values[k] * weight * scales[get_channel(k)] : 0;
            const double rounded = k < 2 ? double(rint(float(scaled))) : rint(scaled);
            sums[k][0] += rounded, sums[k][1] += ceil(fabs(scaled));
            if (k < 2) shard.gradients[2 * element + k] = k && !is_sampled ? -1 : rounded;
        }
        EACH(j, 2) sums[4][j] += is_sampled;
    }
    EACH(i, 10) {
        const double sum = scan_warp(sums[i / 2][i % 2]);
        if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32][i] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= (output ? 4 : 10)) return;
    double sum = 0;
    EACH(warp, THREADS / 32) sum += warp_sums[warp][threadIdx.x];
    const int64 channel = int64(blockIdx.x) * (loss_channel + 3) + get_channel(threadIdx.x / 2);
    partials[2 * channel + threadIdx.x % 2] = sum;
}

// Add to sums[leaf][2][DIGIT_COUNT].
KERNEL sum_residual_digits(
    const RowIndex index, const NodeRanges ranges, const Shard shard,
    const int* __restrict__ leaves, const uint64* __restrict__ prefixes, int shift, uint64* sums
) {
    __shared__ unsigned low_words[2 * DIGIT_COUNT], high_words[2 * DIGIT_COUNT];
    ranges.visit_block_range(index, [&](int i, int64 start, int64 stop, bool) {
        for (int cell = threadIdx.x; cell < 2 * DIGIT_COUNT; cell += THREADS)
            low_words[cell] = high_words[cell] = 0;
        __syncthreads();
        for (int64 position = start + threadIdx.x; position < stop; position += THREADS) {
            const int64 row = index.get_row(position), hessian = shard.gradients[2 * row + 1];
            const uint64 sign_bit = uint64(1) << 63;
            const uint64 bits = __double_as_longlong(shard.targets[row] - shard.scores[row]);
            const uint64 key = bits > sign_bit ? ~bits : bits | sign_bit;
            EACH(j, 2) {
                const uint64 digit = (key >> shift) - prefixes[2 * leaves[i] + j] * DIGIT_COUNT;
                if (hessian <= 0 || digit >= DIGIT_COUNT) continue;
                const int cell = j * DIGIT_COUNT + digit;
                if (const unsigned high = (hessian >> 32) + add_low_word(low_words + cell, hessian))
                    atomicAdd(high_words + cell, high);
            }
        }
        __syncthreads();
        for (int cell = threadIdx.x; cell < 2 * DIGIT_COUNT; cell += THREADS)
            if (const uint64 sum = uint64(high_words[cell]) << 32 | low_words[cell])
                atomicAdd(sums + int64(leaves[i]) * 2 * DIGIT_COUNT + cell, sum);
    });
}
