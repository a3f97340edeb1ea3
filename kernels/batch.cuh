// Loads from single columns of any stored type, for kernels whose lanes run along the rows.

// The stored bits of rows `row + r * step` of a column. Rows from `row_count` on repeat the last.
// Decoding is a separate step, so that the loads of several columns are in flight together.
template <int N>
struct Batch {
    uint64 bits[N];
    int code, category;

    INLINE Batch(const Column& column, int64 row, int step, int64 row_count)
        : code(column.code), category(column.category) {
        const int64 first_row = min(row, row_count - 1);
        const char* address = column.address + first_row * column.stride;
        const int last_offset = min(row_count - 1 - first_row, int64(N) * step);
        switch (get_size()) {
            case 8: load<uint64>(address, column.stride, step, last_offset); break;
            case 4: load<unsigned>(address, column.stride, step, last_offset); break;
            case 2: load<unsigned short>(address, column.stride, step, last_offset); break;
            default: load<unsigned char>(address, column.stride, step, last_offset);
        }
    }

    INLINE bool is_floating() const { return code == F32 || code == F64; }

    // Decode a column that is not floating. uint64 values from 2^63 on become negative.
    INLINE void decode(int64 (&values)[N]) const {
        if (code == I32) {
            EACH(r, N) values[r] = int(bits[r]);
        } else if (code == I16 || code == I8) {
            const int padding = code == I16 ? 16 : 24;
            EACH(r, N) values[r] = int(bits[r] << padding) >> padding;
        } else if (code == INDICATOR) {
            EACH(r, N) values[r] = int(bits[r]) == category;
        } else {
            EACH(r, N) values[r] = bits[r];
        }
    }

    INLINE void decode(double (&values)[N]) const {
        if (code == F32) {
            EACH(r, N) values[r] = __uint_as_float(bits[r]);
        } else if (code == F64) {
            EACH(r, N) values[r] = __longlong_as_double(bits[r]);
        } else if (code == U64) {
            EACH(r, N) values[r] = bits[r];
        } else {
            int64 integers[N];
            decode(integers);
            EACH(r, N) values[r] = integers[r];
        }
    }

private:
    INLINE int get_size() const {
        if (code == F64 || code == I64 || code == U64) return 8;
        if (code == F32 || code == I32 || code == U32 || code == INDICATOR) return 4;
        return code == I16 || code == U16 ? 2 : 1;
    }

    template <class Stored>
    INLINE void load(const char* address, int64 stride, int step, int last_offset) {
        EACH(r, N)
            bits[r] = *as_global<Stored>(address + unsigned(min(r * step, last_offset)) * stride);
    }
};

// Load the weights of rows `row + r * step`, with zeros from `row_count` on. The column may be ONE.
template <int N>
INLINE void load_row_weights(
    const Column& column, int64 row, int step, int64 row_count, double (&weights)[N]
) {
    EACH(r, N) weights[r] = 1;
    if (column.code != ONE) Batch<N>(column, row, step, row_count).decode(weights);
    if (row + (N - 1) * step >= row_count)
        EACH(r, N)
            if (row + r * step >= row_count) weights[r] = 0;
}

// Return the mask of the warp's lanes whose `key` has the same lowest `bit_count` bits as the
// caller's. `__match_any_sync` is slower where most keys differ.
INLINE unsigned match_lanes(int key, int bit_count) {
    unsigned lanes = ALL_LANES;
    for (int bit = 0; bit < bit_count; ++bit) {
        const bool is_set = key >> bit & 1;
        lanes &= __ballot_sync(ALL_LANES, is_set) ^ (is_set ? 0 : ALL_LANES);
    }
    return lanes;
}

// Return how many lanes of a mask precede the caller's.
INLINE int count_earlier_lanes(unsigned lanes) {
    return __popc(lanes & ((1u << threadIdx.x % 32) - 1));
}
