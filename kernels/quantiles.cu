// Instances: bucketize<float,0> bucketize<float,1> bucketize<float,2>
// Instances: bucketize<double,0> bucketize<double,1> bucketize<double,2> draw_stratified_rows
// Headers: fixed_point.cuh

// Where a block has its lookup tables. COUNTS is SHARED_TABLES without groups and weights.
enum Mode { COUNTS, SHARED_TABLES, GLOBAL_TABLES };

// As many threads as the registers allow without spills.
template <class T, int MODE>
constexpr int MAX_THREADS = MODE == GLOBAL_TABLES ? 256
    : MODE == COUNTS && sizeof(T) == 4            ? 768
                                                  : 512;

template <int MODE>
struct TableOffset {
    using Type = unsigned;
};
template <>
struct TableOffset<GLOBAL_TABLES> {
    using Type = uint64;
};

// Return the entry of a table whose index is `offset` / sizeof(T). Offsets in bytes of the
// thresholds save a multiplication in each step of a search.
template <class T, class Entry, class Offset>
INLINE Entry* get_entry(Entry* entries, Offset offset) {
    if (sizeof(Entry) != sizeof(T)) return entries + offset / unsigned(sizeof(T));
    return (Entry*)((const char*)entries + offset);
}

// A segment is one column of one group. Column c of the table belongs to column c % column_count.
struct BucketLayout {
    int group_count, column_count, bucket_count;
    int threshold_count;  // Of a segment: `bucket_count`, or for a binary search a power of two.
    int window_quads;     // A block reads this many quads.
    int slot_count;  // A multiple of `window_quads`, up to 32. Thread t uses table t % slot_count.
};

// A warp reserves this many entries of the output with one atomic addition.
constexpr int CHUNK_SIZE = 512;

// Appends to a list that all warps share. Unused entries of a chunk get the segment -1.
struct WarpAppender {
    uint64* length;
    int* segments;
    int64 capacity;
    int64 next = 0;
    int remaining = 0;

    // Return an index, which may exceed the capacity, for each lane of `votes`. The whole warp
    // calls this.
    INLINE int64 reserve_entries(unsigned votes) {
        const int lane = threadIdx.x % 32, vote_count = __popc(votes);
        if (vote_count > remaining) {
            close_chunk();
            next = __shfl_sync(ALL_LANES, lane == 0 ? atomicAdd(length, uint64(CHUNK_SIZE)) : 0, 0);
            remaining = CHUNK_SIZE;
        }
        const int64 index = next + __popc(votes & ((1u << lane) - 1));
        next += vote_count, remaining -= vote_count;
        return index;
    }

    INLINE void close_chunk() const {
        NO_UNROLL
        for (int i = threadIdx.x % 32; i < remaining && next + i < capacity; i += 32)
            segments[next + i] = -1;
    }
};

// Return values[index]. Indexing the array would move it from registers to local memory.
template <class T>
INLINE T select_register(const T (&values)[4], int index) {
    const T low = index & 1 ? values[1] : values[0], high = index & 1 ? values[3] : values[2];
    return index & 2 ? high : low;
}

// Add each value's weight to sums[limb][segment][bucket], lower min_weights[segment] (the bits of a
// double), and append the values for which collect_mask[segment][bucket] is set to a list.
//
// A value's bucket is the number of thresholds[segment] that it is not less than or equal to. So
// NaN passes them all, even the padding of infinities, and gets the last bucket. For evenly spaced
// thresholds, `linear_maps` has each column's origin and scale that take them to 0 through 1. A
// value is then compared with only the nearest one. Otherwise it is null, for a binary search.
//
// In shared memory the tables are [group][bucket][column of the quad][slot], so that with 32 slots
// each lane has its own bank. `collect_mask` is null if nothing is collected. If `list_length` ends
// above `list_capacity`, the list is incomplete; the same launch always gives the same length.
template <class T, int MODE>
__global__ void __launch_bounds__(MAX_THREADS<T, MODE>, 1) bucketize(
    const Table table, const BucketLayout layout, const FixedPointFormat format,
    const int64* __restrict__ groups, const T* __restrict__ thresholds,
    const T* __restrict__ linear_maps, const bool* __restrict__ collect_mask, unsigned* sums,
    uint64* min_weights, uint64* list_length, int64 list_capacity, T* __restrict__ list_values,
    double* __restrict__ list_weights, int* list_segments
) {
    using Offset = typename TableOffset<MODE>::Type;
    constexpr bool IS_SHARED = MODE != GLOBAL_TABLES;
    const bool has_weights = MODE != COUNTS && table.has_weights;
    const int threshold_count = layout.threshold_count, last_bucket = layout.bucket_count - 1;
    const int first_quad = blockIdx.x * layout.window_quads;
    const int64 sum_count = int64(layout.group_count) * layout.column_count * layout.bucket_count;

    const int bucket_stride = IS_SHARED ? 4 * layout.slot_count : 1;
    const int entry_count = IS_SHARED ? layout.group_count * threshold_count * bucket_stride : 0;
    const int min_weight_count = IS_SHARED && has_weights ? layout.group_count * bucket_stride : 0;
    T* shared_thresholds = get_shared_memory<T>();
    uint64* shared_min_weights = reinterpret_cast<uint64*>(shared_thresholds + entry_count);
    unsigned* shared_sums = reinterpret_cast<unsigned*>(shared_min_weights + min_weight_count);
    unsigned* shared_mask = shared_sums + entry_count * format.limb_count;

    // Call `visit(entry, segment, index)` for a shared table with `length` entries for each
    // segment. The segment of a padding column is -1.
    const auto visit_entries = [&](int length, auto visit) {
        const int offset = threadIdx.x % bucket_stride, step = blockDim.x / bucket_stride;
        const int column =
            4 * (first_quad + offset % layout.window_quads) + offset / layout.slot_count;
        const int entry_count =
            IS_SHARED && threadIdx.x < step * bucket_stride ? layout.group_count * length : 0;
        NO_UNROLL
        for (int i = threadIdx.x / bucket_stride; i < entry_count; i += step) {
            const int segment = i / length * layout.column_count + column % layout.column_count;
            visit(
                i * bucket_stride + offset, column < table.column_count ? segment : -1, i % length
            );
        }
    };
    visit_entries(threshold_count, [&](int entry, int64 segment, int bucket) {
        shared_thresholds[entry] = segment < 0 ? 0 : thresholds[segment * threshold_count + bucket];
        NO_UNROLL
        for (int limb = 0; limb < format.limb_count; ++limb)
            shared_sums[limb * entry_count + entry] = 0;
        if (collect_mask) {
            shared_mask[entry] = segment >= 0
                && collect_mask[segment * layout.bucket_count + min(bucket, last_bucket)];
        }
    });
    if (has_weights)
        visit_entries(1, [&](int entry, int, int) { shared_min_weights[entry] = ~0ull; });
    __syncthreads();

    const int depth = blockDim.x / layout.window_quads, slot = threadIdx.x % layout.slot_count;
    const int quad = first_quad + threadIdx.x % layout.window_quads;
    const int thread_row = 4 * (threadIdx.x / layout.window_quads);
    const bool is_active = thread_row < 4 * depth && quad < table.quad_count;
    const T* block_thresholds = IS_SHARED ? shared_thresholds : thresholds;
    WarpAppender appender{list_length, list_segments, list_capacity};
    int columns[4];
    T origins[4], scales[4];
    EACH(j, 4) {
        // The shuffle keeps the compiler from redoing this division in the loop to save a register.
        columns[j] = __shfl_xor_sync(ALL_LANES, (4 * quad + j) % layout.column_count, 0);
        origins[j] = linear_maps ? linear_maps[2 * columns[j]] : 0;
        scales[j] = linear_maps ? linear_maps[2 * columns[j] + 1] : 0;
    }

    // Most of the time goes to instructions, so dense quads skip the loader's dispatch and shift.
    const bool is_dense = quad < table.dense_quads && table.dense_code == CODE<T>;
    const int64 row_step = int64(gridDim.y) * 4 * depth;
    const int64 address_step = row_step * table.dense_stride;
    int64 row = int64(blockIdx.y) * 4 * depth + thread_row;
    const char* address = table.dense_address + row * table.dense_stride + 4 * quad * sizeof(T);
    const int64 row_limit = is_active ? table.row_count : 0;
    const int iteration_count = (table.row_count - (row - thread_row) + row_step - 1) / row_step;
    T patch[4][4] = {};
    for (int iteration = 0; iteration < iteration_count;
         ++iteration, row += row_step, address += address_step) {
        int valid_rows = 4;
        if (is_dense && row + row_step + 4 <= row_limit) {
            EACH(r, 4) read_vectors<4>(as_global<T>(address + r * table.dense_stride), patch[r]);
            EACH(r, 4) prefetch(address + address_step + r * table.dense_stride);
        } else if ((valid_rows = max(min(row_limit - row, int64(4)), int64(0)))) {
            const QuadLoader<T> loader(table, quad);
            loader.prefetch_patch(row + row_step);
            loader.load(row, patch);
        }
        double weights[4] = {1, 1, 1, 1};
        int row_groups[4];
        bool is_valid[4];
        EACH(r, 4) row_groups[r] = MODE != COUNTS && groups && r < valid_rows ? groups[row + r] : 0;
        if (has_weights) load_weights(table, row, weights);
        EACH(r, 4) {
            is_valid[r] = r < valid_rows && row_groups[r] >= 0 && weights[r] > 0;
            row_groups[r] = max(row_groups[r], 0);
        }

        const auto get_first_entry = [&](int r, int j, int length) -> Offset {
            if (!IS_SHARED)
                return (int64(row_groups[r]) * layout.column_count + columns[j]) * length
                    * sizeof(T);
            return (row_groups[r] * length * bucket_stride + j * layout.slot_count + slot)
                * sizeof(T);
        };
        const Offset bucket_bytes = bucket_stride * sizeof(T);
        Offset entries[4][4];
        EACH(r, 4)
            EACH(j, 4) entries[r][j] = get_first_entry(r, j, threshold_count);
        if (linear_maps) {
            const float last_threshold = last_bucket - 2;
            EACH(r, 4)
                EACH(j, 4) {
                    const T value = patch[r][j];
                    const float fraction = __saturatef((value - origins[j]) * scales[j]);
                    // Adding 2^23 rounds to an integer, at several times the rate of a conversion.
                    const float position = fma(fraction, last_threshold, 8388608.f);
                    Offset entry =
                        entries[r][j] + (__float_as_uint(position) - 0x4b000000u) * bucket_bytes;
                    if (value > *get_entry<T>(block_thresholds, entry)) entry += bucket_bytes;
                    entries[r][j] =
                        isnan(value) ? entries[r][j] + last_bucket * bucket_bytes : entry;
                }
        } else {
            // An entry is the next pivot, and after the last level the bucket.
            int half = threshold_count / 2;
            EACH(r, 4)
                EACH(j, 4) entries[r][j] += (half - 1) * bucket_bytes;
            NO_UNROLL
            do {
                half /= 2;
                const Offset up = max(half, 1) * bucket_bytes, down = -half * bucket_bytes;
                EACH(r, 4)
                    EACH(j, 4) {
                        const T pivot = *get_entry<T>(block_thresholds, entries[r][j]);
                        entries[r][j] += patch[r][j] <= pivot ? down : up;
                    }
            } while (half);
        }

        unsigned collected = 0;  // Bit 4 r + j stands for patch[r][j].
        if (IS_SHARED && !has_weights) {
            EACH(r, 4)
                EACH(j, 4)
                    atomicAdd(get_entry<T>(shared_sums, entries[r][j]), unsigned(is_valid[r]));
        } else {
            EACH(r, 4)
                if (is_valid[r]) {
                    const FixedPointWeight weight(weights[r], format);
                    const uint64 weight_bits = __double_as_longlong(weights[r]);
                    EACH(j, 4)
                        if (IS_SHARED || 4 * quad + j < table.column_count) {
                            if (IS_SHARED) {
                                weight.add_to(
                                    get_entry<T>(shared_sums, entries[r][j]), entry_count
                                );
                            } else {
                                const Offset offset =
                                    entries[r][j] - get_first_entry(r, j, threshold_count);
                                const Offset entry = get_first_entry(r, j, layout.bucket_count)
                                    + min(offset, last_bucket * bucket_bytes);
                                if (has_weights || format.limb_count > 1)
                                    weight.add_to(get_entry<T>(sums, entry), sum_count);
                                else atomicAdd(get_entry<T>(sums, entry), 1u);
                                if (collect_mask)
                                    collected |= *get_entry<T>(collect_mask, entry) << (4 * r + j);
                            }
                            uint64* min_weight = get_entry<T>(
                                IS_SHARED ? shared_min_weights : min_weights,
                                get_first_entry(r, j, 1)
                            );
                            if (weights[r] < 1 && !isnan(patch[r][j])
                                && weight_bits < *static_cast<volatile uint64*>(min_weight)) {
                                atomicMin(min_weight, weight_bits);
                            }
                        }
                }
        }
        if (IS_SHARED && collect_mask) {
            EACH(r, 4)
                EACH(j, 4) collected += *get_entry<T>(shared_mask, entries[r][j]) << (4 * r + j);
            EACH(r, 4)
                if (!is_valid[r]) collected &= ~(15 << 4 * r);
        }

        while (const unsigned votes = collect_mask ? __ballot_sync(ALL_LANES, collected) : 0) {
            const int64 index = appender.reserve_entries(votes);
            if (collected && index < list_capacity) {
                const unsigned bit = __ffs(collected) - 1, r = bit / 4, j = bit % 4;
                T column_values[4];
                EACH(k, 4) column_values[k] = select_register(patch[k], j);
                // Adding zero turns -0 into 0, or a zero's sign would depend on the list's order.
                list_values[index] = select_register(column_values, r) + T(0);
                list_segments[index] = select_register(row_groups, r) * layout.column_count
                    + select_register(columns, j);
                if (has_weights) list_weights[index] = select_register(weights, r);
            }
            collected &= collected - 1;
        }
    }
    appender.close_chunk();

    __syncthreads();
    visit_entries(threshold_count, [&](int entry, int64 segment, int bucket) {
        NO_UNROLL
        for (int limb = 0; limb < format.limb_count && segment >= 0; ++limb) {
            unsigned* target =
                sums + limb * sum_count + segment * layout.bucket_count + min(bucket, last_bucket);
            add_to_limbs(target, sum_count, shared_sums[limb * entry_count + entry]);
        }
    });
    if (has_weights)
        visit_entries(1, [&](int entry, int segment, int) {
            if (segment >= 0) atomicMin(min_weights + segment, shared_min_weights[entry]);
        });
}

// Set rows[i] to a pseudorandom row of the i-th range of `step` rows. The hash is SplitMix64's.
KERNEL draw_stratified_rows(
    int64 row_count, int64 step, int64 seed, int64 sample_size, int64* __restrict__ rows
) {
    const int64 i = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= sample_size) return;
    uint64 hash = (uint64(seed) + i) * 0x9e3779b97f4a7c15ull;
    hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9ull;
    hash = (hash ^ hash >> 27) * 0x94d049bb133111ebull;
    rows[i] = i * step + int64((hash >> 32) * min(step, row_count - i * step) >> 32);
}
