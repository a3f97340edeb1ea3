// Instances: scatter_to_segments<float> scatter_to_segments<double> copy_segments<float>
// Instances: copy_segments<double> select_ranks<float> select_ranks<double>
// Instances: quantize_weights find_ranks compute_u_statistics<float> compute_u_statistics<double>
// Headers: fixed_point.cuh

// Segment s of a flat array is starts[s]:starts[s + 1]. The order within a segment may differ from
// run to run, so weights are summed as integers: each is rounded to a multiple of 1 / scales[s].

INLINE uint64 quantize_weight(double weight, double scale) {
    return max(uint64(rint(weight * scale)), 1ull);
}

// Return the first index of low:high at which `is_before` is false, or `high`.
template <class Predicate>
INLINE int64 find_partition_point(int64 low, int64 high, Predicate is_before) {
    while (low < high) {
        const int64 middle = (low + high) >> 1;
        if (is_before(middle)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// Call `visit(index, segment)` for each element, with the threads of the whole grid.
template <class Visit>
INLINE void visit_elements(const int64* starts, int64 segment_count, Visit visit) {
    const int64 step = int64(gridDim.x) * THREADS;
    for (int64 i = int64(blockIdx.x) * THREADS + threadIdx.x; i < starts[segment_count];
         i += step) {
        const auto is_before = [&](int64 s) { return starts[s + 1] <= i; };
        visit(i, find_partition_point(0, segment_count, is_before));
    }
}

constexpr int SCATTER_ITEMS = 16, MAX_SHARED_CURSORS = 2048;

// Move each entry of a list to the cursor of its segment, which advances, and skip segment -1. With
// a null `values`, only the cursors advance, which counts the entries. Where segments are few, a
// block reserves space for its THREADS * SCATTER_ITEMS entries with one atomic for each segment.
template <class T>
KERNEL scatter_to_segments(
    int64 list_length, const T* __restrict__ list_values, const double* __restrict__ list_weights,
    const int* __restrict__ list_segments, int64 segment_count, uint64* cursors,
    T* __restrict__ values, double* __restrict__ weights
) {
    __shared__ unsigned counts[MAX_SHARED_CURSORS];
    __shared__ uint64 block_starts[MAX_SHARED_CURSORS];
    const int shared_count = segment_count <= MAX_SHARED_CURSORS ? segment_count : 0;
    const int64 first = int64(blockIdx.x) * THREADS * SCATTER_ITEMS + threadIdx.x;
    int segments[SCATTER_ITEMS];
    unsigned offsets[SCATTER_ITEMS];
    T items[SCATTER_ITEMS];
    EACH(k, SCATTER_ITEMS) {
        const int64 i = first + k * THREADS;
        segments[k] = i < list_length ? list_segments[i] : -1;
        items[k] = i < list_length && values ? list_values[i] : 0;
    }
    for (int s = threadIdx.x; s < shared_count; s += THREADS) counts[s] = 0;
    __syncthreads();
    EACH(k, SCATTER_ITEMS)
        offsets[k] = shared_count && segments[k] >= 0 ? atomicAdd(counts + segments[k], 1u) : 0;
    __syncthreads();
    for (int s = threadIdx.x; s < shared_count; s += THREADS) {
        if (counts[s]) block_starts[s] = atomicAdd(cursors + s, uint64(counts[s]));
    }
    __syncthreads();
    EACH(k, SCATTER_ITEMS)
        if (segments[k] >= 0) {
            const uint64 index = shared_count ? block_starts[segments[k]] + offsets[k]
                                              : atomicAdd(cursors + segments[k], 1ull);
            if (values) values[index] = items[k];
            if (weights) weights[index] = list_weights[first + k * THREADS];
        }
}

// Copy segment s to target_starts[s], unless that is negative.
template <class T>
KERNEL copy_segments(
    const T* __restrict__ source, const int64* __restrict__ starts, int64 segment_count,
    const int64* __restrict__ target_starts, T* __restrict__ target
) {
    visit_elements(starts, segment_count, [&](int64 i, int64 s) {
        if (target_starts[s] >= 0) target[target_starts[s] + i - starts[s]] = source[i];
    });
}

KERNEL quantize_weights(
    const double* __restrict__ weights, const int64* __restrict__ starts, int64 segment_count,
    const double* __restrict__ scales, uint64* __restrict__ quantized
) {
    visit_elements(starts, segment_count, [&](int64 i, int64 s) {
        quantized[i] = quantize_weight(weights[i], scales[s]);
    });
}

// `prefix_sums[i]` is the sum of the quantized weights before element i, modulo 2^64, so
// differences within a segment are exact. Without weights it is null.
INLINE uint64 sum_weights(const uint64* prefix_sums, int64 start, int64 stop) {
    return prefix_sums ? prefix_sums[stop] - prefix_sums[start] : stop - start;
}

// A query for the element of start:stop at which the cumulative quantized weight exceeds `rank`.
struct RankQuery {
    int64 start, stop;
    double rank, scale;
};

// Set indices[q][k] to the answer to queries[q], with its rank times 2 k + 1, in sorted segments.
KERNEL find_ranks(
    const RankQuery* __restrict__ queries, int64 query_count, int64 ranks_per_query,
    const uint64* __restrict__ prefix_sums, int64* __restrict__ indices
) {
    const int64 i = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= query_count * ranks_per_query) return;
    const RankQuery query = queries[i / ranks_per_query];
    const uint64 rank = query.rank * (2 * (i % ranks_per_query) + 1);
    indices[i] = find_partition_point(query.start, query.stop - 1, [&](int64 index) {
        return sum_weights(prefix_sums, query.start, index + 1) <= rank;
    });
}

// Keys are unsigned integers in the order of the values.
INLINE unsigned encode_key(float value) {
    const unsigned bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE uint64 encode_key(double value) {
    const uint64 bits = __double_as_longlong(value);
    return bits >> 63 ? ~bits : bits | 1ull << 63;
}
INLINE float decode_key(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }
INLINE double decode_key(uint64 key) {
    return __longlong_as_double(key >> 63 ? key ^ 1ull << 63 : ~key);
}

// Set results[q] to the value that answers queries[q] in unsorted segments, by a radix selection
// with a block for each query. A round makes a histogram of the keys in low:high with two bins for
// each thread, and continues in the bin that holds the rank, clipped to the extremes of the keys.
template <class T>
__global__ void __launch_bounds__(1024, 1) select_ranks(
    const RankQuery* __restrict__ queries, const T* __restrict__ values,
    const double* __restrict__ weights, T* __restrict__ results
) {
    using Key = decltype(encode_key(T()));
    constexpr int ITEMS = 8;
    __shared__ uint64 warp_sums[32], next_rank;
    __shared__ Key min_key, max_key;
    __shared__ int next_bin;
    unsigned* bins = get_shared_memory<unsigned>();  // [limb][bin], with two limbs.
    const int thread_count = blockDim.x, bin_count = 2 * thread_count, lane = threadIdx.x % 32;
    const RankQuery query = queries[blockIdx.x];
    uint64 rank = query.rank;
    Key low = 0, high = ~Key(0);
    while (low < high) {
        int shift = 0;
        while ((high - low) >> shift >= Key(bin_count)) ++shift;
        EACH(k, 4) bins[k * thread_count + threadIdx.x] = 0;
        if (threadIdx.x == 0) min_key = high, max_key = low;
        __syncthreads();

        Key thread_min = high, thread_max = low;
        for (int64 first = query.start + threadIdx.x; first < query.stop;
             first += ITEMS * thread_count) {
            const int remaining = min(query.stop - first, int64(ITEMS * thread_count));
            Key keys[ITEMS];
            EACH(k, ITEMS)
                keys[k] = encode_key(
                    (values + first)[k * thread_count < remaining ? k * thread_count : 0]
                );
            EACH(k, ITEMS)
                if (keys[k] - low <= high - low && k * thread_count < remaining) {
                    unsigned* bin = bins + ((keys[k] - low) >> shift);
                    if (weights)
                        add_to_limbs(
                            bin, bin_count,
                            quantize_weight(weights[first + k * thread_count], query.scale)
                        );
                    else atomicAdd(bin, 1u);
                    thread_min = min(thread_min, keys[k]), thread_max = max(thread_max, keys[k]);
                }
        }
        EACH(level, 5) {
            thread_min = min(thread_min, __shfl_xor_sync(ALL_LANES, thread_min, 1 << level));
            thread_max = max(thread_max, __shfl_xor_sync(ALL_LANES, thread_max, 1 << level));
        }
        if (lane == 0) atomicMin(&min_key, thread_min), atomicMax(&max_key, thread_max);
        __syncthreads();

        uint64 bin_sums[2];
        EACH(k, 2)
            bin_sums[k] =
                bins[2 * threadIdx.x + k] | uint64(bins[bin_count + 2 * threadIdx.x + k]) << 32;
        uint64 inclusive_sum = bin_sums[0] + bin_sums[1], total = 0;
        EACH(level, 5) {
            const uint64 addend = __shfl_up_sync(ALL_LANES, inclusive_sum, 1 << level);
            if (lane >= 1 << level) inclusive_sum += addend;
        }
        if (lane == 31) warp_sums[threadIdx.x / 32] = inclusive_sum;
        const Key round_min = min_key, round_max = max_key;
        __syncthreads();
        for (int warp = 0; warp < thread_count / 32; ++warp) {
            if (warp == threadIdx.x / 32) inclusive_sum += total;
            total += warp_sums[warp];
        }
        // The subtraction wraps around for a bin that starts above the rank.
        uint64 rank_in_bin = min(rank, total - 1) - (inclusive_sum - bin_sums[0] - bin_sums[1]);
        EACH(k, 2) {
            if (rank_in_bin < bin_sums[k]) next_bin = 2 * threadIdx.x + k, next_rank = rank_in_bin;
            rank_in_bin -= bin_sums[k];
        }
        __syncthreads();
        const Key bin_low = low + (Key(next_bin) << shift);
        low = max(bin_low, round_min);
        high = bin_low + min(Key(round_max - bin_low), Key((Key(1) << shift) - 1));
        rank = next_rank;
    }
    if (threadIdx.x == 0) results[blockIdx.x] = decode_key(low);
}

// For each of the sorted segments other_indices[blockIdx.y], add to `doubled_statistics` twice the
// weight of the pairs in which the value of `segment` is greater, plus the weight of the ties. With
// weights, the unit is 1 / scale times the other segment's total weight, where `scale` is that of
// `segment`.
template <class T>
KERNEL compute_u_statistics(
    const T* __restrict__ values, const uint64* __restrict__ prefix_sums,
    const int64* __restrict__ starts, int64 segment, const int64* __restrict__ other_indices,
    uint64* doubled_statistics
) {
    const int64 start = starts[other_indices[blockIdx.y]],
                stop = starts[other_indices[blockIdx.y] + 1];
    if (other_indices[blockIdx.y] == segment || start == stop) return;
    const double other_weight_sum = sum_weights(prefix_sums, start, stop);
    const int64 step = int64(gridDim.x) * THREADS;
    uint64 sum = 0;
    for (int64 i = starts[segment] + int64(blockIdx.x) * THREADS + threadIdx.x;
         i < starts[segment + 1]; i += step) {
        const T value = values[i];
        const int64 lower =
            find_partition_point(start, stop, [&](int64 k) { return values[k] < value; });
        const bool has_ties = lower < stop && values[lower] == value;
        const int64 upper = find_partition_point(lower, has_ties ? stop : lower, [&](int64 k) {
            return values[k] <= value;
        });
        const uint64 doubled_weight =
            sum_weights(prefix_sums, start, lower) + sum_weights(prefix_sums, start, upper);
        sum += prefix_sums
            ? uint64(rint(doubled_weight / other_weight_sum * sum_weights(prefix_sums, i, i + 1)))
            : doubled_weight;
    }
    EACH(level, 5) sum += __shfl_xor_sync(ALL_LANES, sum, 1 << level);
    if (threadIdx.x % 32 == 0) atomicAdd(doubled_statistics + blockIdx.y, sum);
}
