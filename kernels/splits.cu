// Instances: select_rows count_codes assign_splits permute_rows
// Headers: windows.cuh

// Splits and folds: assigning rows to splits, and listing a split's rows.

// These kernels must number rows in order. So each warp takes one chunk of consecutive rows.
// A first launch counts each chunk, and the cumulative counts tell a second launch where to start.
struct Chunk {
    int64 index, start, stop;
    int lane;

    INLINE Chunk(int64 chunk_rows, int64 row_count) {
        index = int64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
        start = index * chunk_rows, stop = min(start + chunk_rows, row_count);
        lane = threadIdx.x % 32;
    }

    INLINE int count_lower_lanes(unsigned lanes) const {
        return __popc(lanes & ((1u << lane) - 1));
    }

    // Return how often a lane's `code` has occurred so far, and advance `counters`. All lanes must
    // call this. A negative code is not counted.
    INLINE int64 advance_counter(int code, int64* counters) const {
        const unsigned peers = __match_any_sync(ALL_LANES, code);
        const int64 ordinal = code < 0 ? 0 : counters[code] + count_lower_lanes(peers);
        __syncwarp();
        if (code >= 0 && peers >> lane == 1) counters[code] = ordinal + 1;
        __syncwarp();
        return ordinal;
    }

    // Return the code of a lane's row in the table's first column, or -1 past the chunk's end.
    INLINE int load_code(const Table& table, int64 row) const {
        return row < stop ? int(load_value(table.columns[0], row, stop)) : -1;
    }
};

// A row is selected if it is in split `split_id`, or with `is_outside` if it is not. Without
// `rows`, write each chunk's number of selected rows to `counts`. With it, `counts` is the
// inclusive cumulative sum of those, and the selected row numbers go to `rows`.
KERNEL select_rows(
    int64 chunk_rows, int64 row_count, const int* __restrict__ split_ids, int split_id,
    bool is_outside, int64* counts, int64* __restrict__ rows
) {
    const Chunk chunk(chunk_rows, row_count);
    int64 selected_count = rows && chunk.index ? counts[chunk.index - 1] : 0;
    for (int64 start = chunk.start; start < chunk.stop; start += 32 * BATCH_ROWS) {
        const int64 row = start + chunk.lane;
        int row_split_ids[BATCH_ROWS];
        EACH(r, BATCH_ROWS) row_split_ids[r] = split_ids[min(row + 32 * r, chunk.stop - 1)];
        EACH(r, BATCH_ROWS) {
            const bool is_selected =
                row + 32 * r < chunk.stop && (row_split_ids[r] == split_id) != is_outside;
            const unsigned lanes = __ballot_sync(ALL_LANES, is_selected);
            if (rows && is_selected)
                rows[selected_count + chunk.count_lower_lanes(lanes)] = row + 32 * r;
            selected_count += __popc(lanes);
        }
    }
    if (!rows && chunk.lane == 0) counts[chunk.index] = selected_count;
}

// Add to counts[chunk][code]. If `first_rows` is given, lower it to each code's first row.
KERNEL count_codes(
    int64 chunk_rows, const Table codes, int64 code_count, int64* counts, int64* first_rows
) {
    const Chunk chunk(chunk_rows, codes.row_count);
    for (int64 start = chunk.start; start < chunk.stop; start += 32) {
        const int code = chunk.load_code(codes, start + chunk.lane);
        const bool is_first = chunk.advance_counter(code, counts + chunk.index * code_count) == 0;
        if (first_rows && code >= 0 && is_first) atomicMin(first_rows + code, start + chunk.lane);
    }
}

// The permutation must equal that of `devices/cpu/sampling/splits.py`, bit for bit.
constexpr uint64 FIRST_MULTIPLIER = 0x9E3779B97F4A7C15, SECOND_MULTIPLIER = 0xD6E8FEB86659FD93;

INLINE uint64 mix_bits(uint64 value) {
    value *= FIRST_MULTIPLIER;
    return (value ^ value >> 32) * SECOND_MULTIPLIER;
}

INLINE uint64 advance_digit(uint64 digit, uint64 base, uint64 noise) {
    digit += (mix_bits(noise) >> 32) * base >> 32;
    return digit < base ? digit : digit - base;
}

// Map a rank below `size` to another, one to one, with a Feistel network on two digits.
INLINE uint64 permute_rank(uint64 rank, uint64 size, uint64 key) {
    const uint64 base = uint64(sqrt(double(size))) + 1;
    uint64 high = rank / base, low = rank - high * base;
    do {
        uint64 round_key = key;
        for (int round = 0; round < (base > 256 ? 2 : 8); ++round) {
            high = advance_digit(high, base, low ^ round_key);
            low = advance_digit(low, base, high ^ ~round_key);
            round_key += SECOND_MULTIPLIER;
        }
    } while (high * base + low >= size);
    return high * base + low;
}

// Write each row's split, as `Device.assign_splits` defines it. ranks[chunk][stratum] is the rank
// of the chunk's first row in each stratum. If `strata` has no columns, row r has rank `ranks[0] +
// r`.
KERNEL assign_splits(
    int64 chunk_rows, const Table strata, int64 stratum_count, int64* ranks,
    const int64* __restrict__ edges, int split_count, const uint64* __restrict__ keys,
    int* __restrict__ split_ids
) {
    const Chunk chunk(chunk_rows, strata.row_count);
    for (int64 start = chunk.start; start < chunk.stop; start += 32) {
        const int64 row = start + chunk.lane;
        const int stratum = strata.column_count ? chunk.load_code(strata, row) : 0;
        int64 rank = strata.column_count
            ? chunk.advance_counter(stratum, ranks + chunk.index * stratum_count)
            : *ranks + row;
        if (row >= chunk.stop) continue;
        const int64* stratum_edges = edges + int64(stratum) * (split_count + 1);
        const int64 size = stratum_edges[split_count];
        if (keys && rank < size) rank = permute_rank(rank, size, mix_bits(keys[stratum]));
        int split_id = 0;
        for (int span = split_count; span > 1; span -= span / 2) {
            split_id += stratum_edges[split_id + span / 2] <= rank ? span / 2 : 0;
        }
        split_ids[row] = split_id;
    }
}

// out[i] = rows[p(i)], for the permutation p that `key` selects.
KERNEL permute_rows(
    const int64* __restrict__ rows, int64 row_count, uint64 key, int64* __restrict__ out
) {
    const int64 index = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (index < row_count) out[index] = rows[permute_rank(index, row_count, mix_bits(key))];
}
