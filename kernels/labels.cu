// Instances: count_labels<1> count_labels<2> look_up_codes
// Headers: batch.cuh

// Columns of labels that are whole numbers. NaN is a missing label.

constexpr int N = 8;
constexpr uint64 SIGN_BIT = 1ull << 63;

// Decode labels. Return a mask of the rows that have none, and set `has_fraction` if any label is
// not a whole number that float64 holds exactly.
INLINE unsigned decode_labels(const Batch<N>& batch, int64 (&labels)[N], bool& has_fraction) {
    unsigned missing = 0;
    if (batch.is_floating()) {
        double values[N];
        batch.decode(values);
        EACH(r, N) {
            const bool is_exact = fabs(values[r]) < 9007199254740992.0;
            labels[r] = is_exact ? values[r] : 0;
            if (isnan(values[r])) missing |= 1 << r;
            else has_fraction |= labels[r] != values[r];
        }
    } else {
        batch.decode(labels);
    }
    return missing;
}

// Extend a range by the labels that are not missing. Comparisons of 64 bits take four instructions.
INLINE void extend_range(
    const int64 (&labels)[N], unsigned missing, int64& minimum, int64& maximum
) {
    int lowest = labels[0], highest = labels[0], is_irregular = missing;
    EACH(r, N) {
        const int label = labels[r];
        lowest = min(lowest, label), highest = max(highest, label);
        is_irregular |= int(labels[r] >> 32) ^ label >> 31;
    }
    if (is_irregular) {
        EACH(r, N)
            if (!(missing >> r & 1))
                minimum = min(minimum, labels[r]), maximum = max(maximum, labels[r]);
    } else {
        minimum = min(minimum, int64(lowest)), maximum = max(maximum, int64(highest));
    }
}

// Count the combinations of the labels of one or two columns, without knowing their range: a label
// is taken modulo 2^bit_count, which is unambiguous if the range turns out to be that narrow.
//
// `result` starts as zeros. It receives `has_fraction`, then each column's maximum and the
// complement of its minimum, both with the sign bit flipped, and from HEADER_SIZE on the counts.
//
// Each block counts in shared memory the combinations that first claim a slot of its cache, which
// the frequent ones do. The others are counted in global memory.
template <int COLUMNS>
__global__ void __launch_bounds__(THREADS, 3) count_labels(
    const Column first, const Column second, int64 row_count, int bit_count,
    uint64* __restrict__ result
) {
    // Pairs of labels below CACHE_PITCH have distinct slots.
    constexpr int HEADER_SIZE = 5, CACHE_SIZE = 4096, CACHE_PITCH = 63;
    __shared__ int cached_keys[CACHE_SIZE];
    __shared__ unsigned cached_counts[CACHE_SIZE];
    for (int slot = threadIdx.x; slot < CACHE_SIZE; slot += THREADS)
        cached_keys[slot] = -1, cached_counts[slot] = 0;
    __syncthreads();

    const int mask = (1 << bit_count) - 1;
    const auto add = [&](int key, unsigned row_increment) {
        const int slot = (COLUMNS == 1 ? key : (key >> bit_count) * CACHE_PITCH + (key & mask))
            & (CACHE_SIZE - 1);
        int cached_key = cached_keys[slot];
        if (cached_key < 0) cached_key = atomicCAS(&cached_keys[slot], -1, key);
        if (cached_key < 0 || cached_key == key) atomicAdd(&cached_counts[slot], row_increment);
        else atomicAdd(&result[HEADER_SIZE + key], uint64(row_increment));
    };

    bool has_fraction = false;
    int64 minimum[COLUMNS], maximum[COLUMNS];
    EACH(c, COLUMNS) minimum[c] = int64(~SIGN_BIT), maximum[c] = int64(SIGN_BIT);
    const int64 step = int64(gridDim.x) * THREADS * N;
    for (int64 row = int64(blockIdx.x) * THREADS * N + threadIdx.x; row < row_count; row += step) {
        const Batch<N> first_batch(first, row, THREADS, row_count);
        const Batch<N> second_batch =
            COLUMNS == 2 ? Batch<N>(second, row, THREADS, row_count) : first_batch;
        unsigned skipped =
            ~0u << (int(min(row_count - row, int64(N * THREADS))) + THREADS - 1) / THREADS;
        int keys[N] = {};
        EACH(c, COLUMNS) {
            int64 labels[N];
            const unsigned missing =
                decode_labels(c ? second_batch : first_batch, labels, has_fraction);
            EACH(r, N) keys[r] = keys[r] << bit_count | (labels[r] & mask);
            extend_range(labels, missing, minimum[c], maximum[c]);
            skipped |= missing;
        }
        // Sorted labels would otherwise make every lane add to one address.
        bool is_constant = skipped == ~0u << N;
        EACH(r, N) is_constant &= keys[r] == keys[0];
        if (is_constant) add(keys[0], N);
        else
            EACH(r, N)
                if (!(skipped >> r & 1)) add(keys[r], 1);
    }

    if (__any_sync(ALL_LANES, has_fraction) && threadIdx.x % 32 == 0) atomicOr(result, 1ull);
    EACH(c, COLUMNS) {
        for (int distance = 16; distance; distance /= 2) {
            minimum[c] = min(minimum[c], __shfl_xor_sync(ALL_LANES, minimum[c], distance));
            maximum[c] = max(maximum[c], __shfl_xor_sync(ALL_LANES, maximum[c], distance));
        }
        if (threadIdx.x % 32 == 0) {
            atomicMax(&result[1 + 2 * c], maximum[c] ^ SIGN_BIT);
            atomicMax(&result[2 + 2 * c], ~(minimum[c] ^ SIGN_BIT));
        }
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < CACHE_SIZE; slot += THREADS) {
        if (cached_counts[slot])
            atomicAdd(&result[HEADER_SIZE + cached_keys[slot]], uint64(cached_counts[slot]));
    }
}

// Write lookup[label - minimum] for each row, or -1 where the label is missing.
KERNEL look_up_codes(
    const Column column, int64 row_count, int64 minimum, const int* __restrict__ lookup,
    int* __restrict__ codes
) {
    const int64 row = int64(blockIdx.x) * THREADS * N + threadIdx.x;
    int64 labels[N];
    bool has_fraction = false;
    const unsigned missing =
        decode_labels(Batch<N>(column, row, THREADS, row_count), labels, has_fraction);
    EACH(r, N)
        if (row + r * THREADS < row_count) {
            codes[row + r * THREADS] = missing >> r & 1 ? -1 : lookup[labels[r] - minimum];
        }
}
