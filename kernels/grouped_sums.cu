// Instances: sum_in_shared_memory<Moments> sum_in_shared_memory<Totals>
// Instances: sum_in_shared_memory<Powers>
// Instances: sum_segments<float,Moments> sum_segments<float,Totals> sum_segments<float,Powers>
// Instances: sum_segments<double,Moments> sum_segments<double,Totals> sum_segments<double,Powers>
// Instances: merge_partials<Moments> merge_partials<Totals> merge_partials<Powers>
// Headers: batch.cuh accumulators.cuh

// Sums by group. No two threads add to one sum at once, and the order of additions is fixed.
//
// The first two kernels leave partials[index][column], and in partial_groups[index] their group,
// or -1. The partials of one group are consecutive. `merge_partials` adds them to the output.

// For few groups. Block (x, y) takes column x and every gridDim.y-th tile of rows, and leaves a
// partial for each group. Lanes run along the rows.
//
// Each warp has 2^copy_bits copies of each group's sums in shared memory. Lanes that share a copy
// and meet the same group add one after another. With 32 copies that never happens.
template <class Sums>
KERNEL sum_in_shared_memory(
    const Table table, const Column groups, const Output output, int copy_bits,
    Sums* __restrict__ partials, int* __restrict__ partial_groups
) {
    constexpr int N = 16, WARPS = THREADS / 32;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = blockIdx.x;
    const int copy_count = 1 << copy_bits, slot_count = output.group_count << copy_bits;
    Sums* const block_sums = get_shared_memory<Sums>();
    Sums* const warp_sums = block_sums + warp * slot_count;
    for (int slot = lane; slot < slot_count; slot += 32) {
        warp_sums[slot].start(output, output.get_cell(slot >> copy_bits, column));
    }
    __syncwarp();

    const Column source = table.columns[column];
    const Column weight_source = table.columns[4 * table.quad_count];
    const int64 tile_step = int64(gridDim.y) * THREADS * N;
    for (int64 first_row = (blockIdx.y * WARPS + warp) * 32 * N; first_row < table.row_count;
         first_row += tile_step) {
        const int64 row = first_row + lane;
        const Batch<N> group_batch(groups, row, 32, table.row_count);
        const Batch<N> value_batch(source, row, 32, table.row_count);
        int64 row_groups[N];
        double values[N], weights[N];
        int slots[N];
        group_batch.decode(row_groups), value_batch.decode(values);
        const int copy = lane & (copy_count - 1);
        EACH(r, N)
            slots[r] = row_groups[r] < 0 ? slot_count : int(row_groups[r]) << copy_bits | copy;
        load_row_weights(weight_source, row, 32, table.row_count, weights);
        EACH(r, N)
            if (first_row + 32 * r < table.row_count) {
                int conflict_rank = copy_count == 32
                    ? 0
                    : count_earlier_lanes(match_lanes(slots[r], 32 - __clz(slot_count)));
                if (slots[r] == slot_count) conflict_rank = -1;
                NO_UNROLL
                do {
                    if (conflict_rank == 0) warp_sums[slots[r]].add(output, values[r], weights[r]);
                    __syncwarp();
                } while (copy_count < 32 && __any_sync(ALL_LANES, --conflict_rank >= 0));
            }
    }
    __syncthreads();

    for (int group = warp; group < output.group_count; group += WARPS) {
        Sums sums;
        sums.start(output, output.get_cell(group, column));
        for (int copy = lane; copy < WARPS * copy_count; copy += 32) {
            const int slot = group << copy_bits | (copy & (copy_count - 1));
            sums.merge(block_sums[(copy >> copy_bits) * slot_count + slot]);
        }
        merge_lanes(sums);
        const int64 index = group * gridDim.y + blockIdx.y;
        if (lane == 0) partials[index * output.column_count + column] = sums;
        if (lane == 0 && column == 0) partial_groups[index] = group;
    }
}

// For any number of groups, and a table whose rows are contiguous. `entries` are its rows in order
// of their groups, as group_sort.cu leaves them, and a segment is the entries of one group.
//
// A thread takes one quad of a range of `range_length` entries, gathers those rows, and keeps the
// sums of the current segment in registers. It adds segments that start in its range to the output.
// One that started earlier becomes the range's partial. Ranges are equal however skewed the groups
// are. Any weights are float64.
template <class T, class Sums>
__global__ void __launch_bounds__(THREADS, Sums::FIELD_COUNT > 5 ? 1 : BLOCKS_PER_SM) sum_segments(
    const T* __restrict__ table, int64 row_stride, const Column weight_source,
    const int64* __restrict__ entries, int entry_count, int range_length, const Output output,
    Sums* __restrict__ partials, int* __restrict__ partial_groups
) {
    // The rows whose loads are in flight together.
    constexpr int N = (Sums::FIELD_COUNT > 5 ? 40 : 20) / sizeof(T);
    const int quad_count = (output.column_count + 3) / 4;
    const int thread = blockIdx.x * THREADS + threadIdx.x;
    const int range = thread / quad_count, column = thread % quad_count * 4;
    if (int64(range) * range_length >= entry_count) return;
    const int last_offset = min(output.column_count - 1 - column, 3);
    const bool is_vector = last_offset == 3 && (int64(table) | row_stride) % 16 == 0;
    const bool has_weights = weight_source.code != ONE;
    const char* const values = reinterpret_cast<const char*>(table + column);

    int index = range * range_length, group = entries[index] >> 32;
    const int stop = min(index + range_length, entry_count);
    bool is_partial = index && entries[index - 1] >> 32 == group && group < output.group_count;
    if (column == 0) partial_groups[range] = is_partial ? group : -1;

    // Load the next rows of the current segment, and return their number.
    int rows[N];
    const auto load_rows = [&] {
        int loaded_count = 0;
        EACH(r, N) {
            const int64 entry = entries[min(index + r, stop - 1)];
            rows[r] = entry, loaded_count += entry >> 32 == group;
        }
        return min(loaded_count, stop - index);
    };

    while (group < output.group_count) {
        Sums sums[4];
        EACH(j, 4) {
            const int64 cell = output.get_cell(group, column + min(j, last_offset));
            if (is_partial) sums[j].start(output, cell);
            else load_sums(output, cell, sums[j]);
        }
        for (int loaded_count = load_rows(); loaded_count;) {
            // The last N - loaded_count rows belong to later segments, and get no weight.
            T patch[N][4];
            double weights[N];
            if (is_vector) {
                EACH(r, N) read_vectors<4>(as_global<T>(values + rows[r] * row_stride), patch[r]);
            } else {
                EACH(r, N)
                    EACH(j, 4)
                        patch[r][j] =
                            as_global<T>(values + rows[r] * row_stride)[min(j, last_offset)];
            }
            EACH(r, N) weights[r] = r < loaded_count;
            if (has_weights)
                EACH(r, N)
                    if (r < loaded_count) {
                        weights[r] = *as_global<double>(
                            weight_source.address + rows[r] * weight_source.stride
                        );
                    }
            index += loaded_count;
            const int next_count = load_rows();
            // Registers hold too few rows to keep the memory busy during the arithmetic.
            EACH(r, N) prefetch(values + rows[r] * row_stride);

            T zeros[4] = {};  // They become NaN if a value is not finite.
            EACH(r, N)
                EACH(j, 4) zeros[j] = fma(patch[r][j], T(0), zeros[j]);
            bool is_regular = true;
            EACH(j, 4) is_regular &= (zeros[j] == 0) & sums[j].has_origin(output);
            if (is_regular)
                EACH(r, N)
                    EACH(j, 4) sums[j].add_unchecked(output, patch[r][j], weights[r]);
            else
                EACH(r, N)
                    EACH(j, 4) sums[j].add(output, patch[r][j], weights[r]);
            loaded_count = next_count;
        }
        EACH(j, 4)
            if (j <= last_offset) {
                if (is_partial) partials[int64(range) * output.column_count + column + j] = sums[j];
                else store_sums(output, output.get_cell(group, column + j), sums[j]);
            }
        is_partial = false;
        group = index < stop ? entries[index] >> 32 : output.group_count;
    }
}

// A warp takes one partial of one column. The warp of a group's first merges all of the group's.
template <class Sums>
KERNEL merge_partials(
    const Sums* __restrict__ partials, const int* __restrict__ partial_groups, int partial_count,
    const Output output
) {
    const int64 warp = int64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    const int first = warp / output.column_count, column = warp % output.column_count;
    const int lane = threadIdx.x % 32;
    if (first >= partial_count) return;
    const int group = partial_groups[first];
    if (group < 0 || (first && partial_groups[first - 1] == group)) return;
    Sums sums;
    const int64 cell = output.get_cell(group, column);
    if (lane == 0) load_sums(output, cell, sums);
    else sums.start(output, cell);
    for (int index = first + lane; index < partial_count && partial_groups[index] == group;
         index += 32) {
        sums.merge(partials[int64(index) * output.column_count + column]);
    }
    merge_lanes(sums);
    if (lane == 0) store_sums(output, cell, sums);
}
