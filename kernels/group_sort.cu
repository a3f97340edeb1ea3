// Instances: count_digits scatter_by_digit
// Headers: batch.cuh

// A stable radix sort of rows by group. An entry holds a row's group in its high 32 bits and the
// row's index in its low ones. Rows without a group get `group_count`, and so come last.
//
// Both kernels read `source`: the groups in the first pass, where `shift` is 0, and then the
// previous pass's entries. Each block takes `rows_per_block` consecutive rows.

constexpr int MAX_DIGITS = 1024, ROWS_PER_THREAD = 8;
constexpr int TILE_ROWS = THREADS * ROWS_PER_THREAD, WARPS = THREADS / 32;

// Load a thread's entries of the tile at `first_row`. A warp has consecutive rows, 32 at a time.
// Return the first of the thread's rows.
INLINE int load_entries(
    const Column& source, int first_row, int row_count, int group_count, int shift,
    int64 (&entries)[ROWS_PER_THREAD]
) {
    const int row = first_row + threadIdx.x / 32 * 32 * ROWS_PER_THREAD + threadIdx.x % 32;
    Batch<ROWS_PER_THREAD>(source, row, 32, row_count).decode(entries);
    if (shift == 0) {
        EACH(r, ROWS_PER_THREAD)
            entries[r] = (entries[r] < 0 ? group_count : entries[r]) << 32 | (row + 32 * r);
    }
    return row;
}

INLINE int get_digit(int64 entry, int shift, int digit_bits) {
    return int(entry >> 32) >> shift & ((1 << digit_bits) - 1);
}

// Write to counts[digit][block] how many of a block's rows have each digit.
KERNEL count_digits(
    const Column source, int row_count, int rows_per_block, int group_count, int shift,
    int digit_bits, int* __restrict__ counts
) {
    __shared__ int block_counts[MAX_DIGITS];
    for (int digit = threadIdx.x; digit < 1 << digit_bits; digit += THREADS)
        block_counts[digit] = 0;
    __syncthreads();
    const int start = blockIdx.x * rows_per_block, stop = min(start + rows_per_block, row_count);
    for (int first_row = start; first_row < stop; first_row += TILE_ROWS) {
        int64 entries[ROWS_PER_THREAD];
        const int row = load_entries(source, first_row, stop, group_count, shift, entries);
        EACH(r, ROWS_PER_THREAD) {
            if (row + 32 * r < stop)
                atomicAdd(&block_counts[get_digit(entries[r], shift, digit_bits)], 1);
        }
    }
    __syncthreads();
    for (int digit = threadIdx.x; digit < 1 << digit_bits; digit += THREADS) {
        counts[digit * gridDim.x + blockIdx.x] = block_counts[digit];
    }
}

// Write the entries to `sorted`, in order of one digit. `ends` is the cumulative sum of the counts.
KERNEL scatter_by_digit(
    const Column source, int row_count, int rows_per_block, int group_count, int shift,
    int digit_bits, const int* __restrict__ ends, int64* __restrict__ sorted
) {
    // For each digit: the block's next output index, and each warp's count, then its first index.
    __shared__ int next_index[MAX_DIGITS], by_warp[WARPS][MAX_DIGITS];
    int* counters = by_warp[threadIdx.x / 32];
    const int digit_count = 1 << digit_bits;
    for (int digit = threadIdx.x; digit < digit_count; digit += THREADS) {
        const int index = digit * gridDim.x + blockIdx.x;
        next_index[digit] = index ? ends[index - 1] : 0;
    }
    const int start = blockIdx.x * rows_per_block, stop = min(start + rows_per_block, row_count);
    for (int first_row = start; first_row < stop; first_row += TILE_ROWS) {
        int64 entries[ROWS_PER_THREAD];
        const int row = load_entries(source, first_row, stop, group_count, shift, entries);
        __syncwarp();
        for (int digit = threadIdx.x % 32; digit < digit_count; digit += 32) counters[digit] = 0;
        __syncwarp();

        // Rows past the end are counted too, but they follow all others and so displace none.
        int ranks[ROWS_PER_THREAD];
        EACH(r, ROWS_PER_THREAD) {
            const int digit = get_digit(entries[r], shift, digit_bits),
                      digit_row_count = counters[digit];
            const unsigned lanes = match_lanes(digit, digit_bits);
            ranks[r] = digit_row_count + count_earlier_lanes(lanes);
            __syncwarp();
            if (ranks[r] == digit_row_count) counters[digit] = digit_row_count + __popc(lanes);
            __syncwarp();
        }
        __syncthreads();

        for (int digit = threadIdx.x; digit < digit_count; digit += THREADS) {
            int index = next_index[digit];
            EACH(warp, WARPS) {
                const int digit_row_count = by_warp[warp][digit];
                by_warp[warp][digit] = index;
                index += digit_row_count;
            }
            next_index[digit] = index;
        }
        __syncthreads();

        EACH(r, ROWS_PER_THREAD) {
            if (row + 32 * r < stop)
                sorted[counters[get_digit(entries[r], shift, digit_bits)] + ranks[r]] = entries[r];
        }
    }
}
