// The loader: the only code that knows an input's layout and dtype. It follows intrinsics.cuh.
//
// Four adjacent columns are a quad, and 4 rows of a quad are a patch. A patch consists of whole
// 16-byte vectors in either memory order, so transposing it is free. There are two ways to read:
// `QuadLoader` loads patches into registers, for kernels that use each value once, and `copy_tile`
// copies tiles to shared memory asynchronously, for kernels that reuse values.

// In the order of STORAGE_DTYPES, and then the columns that are not stored as numbers: zeros for
// padding, ones, and 1 where an int32 code equals the column's `category`.
enum Code { F32, F64, I64, I32, I16, I8, U64, U32, U16, U8, BOOL, ZERO, ONE, INDICATOR };

template <class T>
constexpr int CODE = sizeof(T) == 4 ? F32 : F64;

// How a quad is read. All but MIXED are for four columns of one floating dtype and one stride.
enum Access { MIXED, SCALARS, VECTORS_ACROSS, VECTORS_DOWN };

struct alignas(16) Column {
    const char* address;
    int64 stride;
    int code;
    int access;  // Set in the first column of a quad.
    int category;
};

// A kernel takes this by value. `column_descriptors.py` builds it.
struct Table {
    const Column* columns;  // 4 * quad_count columns, then the weights, which are ONE if absent.
    const double* shift;    // `column_count` values to subtract, or null.
    // The first `dense_quads` quads are one row-major array of `dense_code`, aligned to 16 bytes.
    const char* dense_address;
    int64 dense_stride;
    int64 row_count;
    int column_count;     // Without the ones and the padding.
    int quad_count;       // With them.
    int row_major_quads;  // The leading quads whose values are adjacent within a row.
    int dense_quads;
    int dense_code;
    int has_weights;

    INLINE double get_shift(int column) const {
        return shift && column < column_count ? shift[column] : 0;
    }
};

INLINE double get_infinity() { return __longlong_as_double(0x7ff0000000000000); }

template <class T>
struct alignas(16) Vector {
    static constexpr int size = 16 / sizeof(T);
    T at[size];
};

// Copy `VALUE_COUNT` values from aligned memory into registers.
template <int VALUE_COUNT, class T>
INLINE void read_vectors(const T* source, T* values) {
    EACH(v, VALUE_COUNT / Vector<T>::size) {
        const Vector<T> vector = reinterpret_cast<const Vector<T>*>(source)[v];
        EACH(k, Vector<T>::size) values[v * Vector<T>::size + k] = vector.at[k];
    }
}

// Copy four values from registers into aligned memory.
template <class T>
INLINE void write_vectors(const T* values, T* target) {
    EACH(v, 4 / Vector<T>::size) {
        Vector<T> vector;
        EACH(k, Vector<T>::size) vector.at[k] = values[v * Vector<T>::size + k];
        reinterpret_cast<Vector<T>*>(target)[v] = vector;
    }
}

template <class T, class Stored>
INLINE T convert_value(Stored value) {
    return T(value);
}

template <>
INLINE double convert_value<double, float>(float value) {
    return widen_float(value);
}

template <class Stored>
INLINE const Stored* as_global(const char* address) {
    __builtin_assume(__isGlobal(address));  // Otherwise every load tests its address space.
    return reinterpret_cast<const Stored*>(address);
}

template <class Stored, int N>
INLINE void load_stored(const char* address, const int64 (&offsets)[N], double (&values)[N]) {
    EACH(r, N) values[r] = convert_value<double>(*as_global<Stored>(address + offsets[r]));
}

// Load rows `row + r * row_step` of any column, minus `shift`, with zeros from `row_count` on.
template <class T, int N>
INLINE void load_column(
    const Column& column, double shift, int64 row, int row_step, int64 row_count, T (&values)[N]
) {
    // Rows past the end repeat the first: a branch around each load would double the compile time.
    int64 offsets[N];
    EACH(r, N)
        offsets[r] = (row + r * row_step < row_count ? row + r * row_step : row) * column.stride;
    double stored[N] = {};
    switch (row < row_count ? column.code : ZERO) {
        case F32: load_stored<float>(column.address, offsets, stored); break;
        case F64: load_stored<double>(column.address, offsets, stored); break;
        case I64: load_stored<int64>(column.address, offsets, stored); break;
        case I32: load_stored<int>(column.address, offsets, stored); break;
        case I16: load_stored<short>(column.address, offsets, stored); break;
        case I8: load_stored<signed char>(column.address, offsets, stored); break;
        case U64: load_stored<uint64>(column.address, offsets, stored); break;
        case U32: load_stored<unsigned>(column.address, offsets, stored); break;
        case U16: load_stored<unsigned short>(column.address, offsets, stored); break;
        case U8:
        case BOOL: load_stored<unsigned char>(column.address, offsets, stored); break;
        case ONE:
            EACH(r, N) stored[r] = 1;
            break;
        case INDICATOR:
            EACH(r, N) stored[r] = *as_global<int>(column.address + offsets[r]) == column.category;
    }
    EACH(r, N) values[r] = row + r * row_step < row_count ? T(stored[r] - shift) : 0;
}

// Return one unshifted value of a column, or 0 from `row_count` on.
INLINE double load_value(const Column& column, int64 row, int64 row_count) {
    double values[1];
    load_column(column, 0, row, 1, row_count, values);
    return values[0];
}

INLINE void prefetch_value(const Column& column, int64 row) {
    if (column.address) prefetch(column.address + row * column.stride);
}

INLINE void prefetch_weight(const Table& table, int64 row) {
    if (table.has_weights && row < table.row_count)
        prefetch_value(table.columns[4 * table.quad_count], row);
}

// Load the weights of N consecutive rows, with zeros past the table's end.
template <class T, int N>
INLINE void load_weights(const Table& table, int64 row, T (&weights)[N]) {
    if (table.has_weights) {
        load_column(table.columns[4 * table.quad_count], 0, row, 1, table.row_count, weights);
    } else {
        EACH(r, N) weights[r] = row + r < table.row_count;
    }
}

// Loads patches of one quad, minus its shift. Where T is float, the shift of a float32 column must
// be a float32 value.
template <class T>
struct QuadLoader {
    const Table& table;
    int quad;
    T shift[4];

    INLINE QuadLoader(const Table& table, int quad) : table(table), quad(quad) {
        EACH(j, 4) shift[j] = T(table.get_shift(4 * quad + j));
    }

    // Set patch[r][j] to row `row + r` of column j, or to 0 past the end. `row` is a multiple of 4.
    INLINE void load(int64 row, T (&patch)[4][4]) const {
        const Column* columns = table.columns + 4 * quad;
        const bool is_dense = quad < table.dense_quads;
        const bool is_regular =
            (is_dense || columns->access != MIXED) && row + 4 <= table.row_count;
        const int code = is_dense ? table.dense_code : columns->code;
        if (is_regular && code == F32) {
            load_floats<float>(columns, is_dense, row, patch);
        } else if (is_regular && sizeof(T) == 8) {
            load_floats<double>(columns, is_dense, row, patch);
        } else {
            // Unrolled, this would be most of a kernel's code and compile time. Registers cannot
            // be indexed, so each column enters at the right and the others shift left.
            EACH(r, 4)
                EACH(j, 4) patch[r][j] = 0;
            NO_UNROLL
            for (int j = 0; j < 4; ++j) {
                T values[4] = {};
                if (columns[j].code != ZERO) {
                    load_column(
                        columns[j], table.get_shift(4 * quad + j), row, 1, table.row_count, values
                    );
                }
                EACH(r, 4)
                    EACH(k, 4) patch[r][k] = k < 3 ? patch[r][(k + 1) % 4] : values[r];
            }
        }
    }

    // Start to move a later patch into the L2 cache. Its diagonal touches each row and each column.
    INLINE void prefetch_patch(int64 row) const {
        if (row + 4 > table.row_count) return;
        if (quad < table.dense_quads) {
            const char* first = table.dense_address + quad * (table.dense_code == F32 ? 16 : 32);
            EACH(r, 4) prefetch(first + (row + r) * table.dense_stride);
        } else {
            NO_UNROLL
            for (int j = 0; j < 4; ++j) prefetch_value(table.columns[4 * quad + j], row + j);
        }
    }

private:
    // All loads are issued before the first value is used.
    template <class Stored>
    INLINE void load_floats(
        const Column* columns, bool is_dense, int64 row, T (&patch)[4][4]
    ) const {
        const int64 stride = is_dense ? table.dense_stride : columns->stride, offset = row * stride;
        Stored stored[4][4];
        if (is_dense || columns->access == VECTORS_ACROSS) {
            const char* first =
                is_dense ? table.dense_address + 4 * quad * sizeof(Stored) : columns->address;
            EACH(r, 4) read_vectors<4>(as_global<Stored>(first + offset + r * stride), stored[r]);
        } else if (columns->access == VECTORS_DOWN) {
            EACH(j, 4) {
                Stored values[4];
                read_vectors<4>(as_global<Stored>(columns[j].address + offset), values);
                EACH(r, 4) stored[r][j] = values[r];
            }
        } else {
            EACH(j, 4)
                EACH(r, 4) {
                    stored[r][j] = *as_global<Stored>(columns[j].address + offset + r * stride);
                }
        }
        EACH(r, 4)
            EACH(j, 4) patch[r][j] = convert_value<T>(stored[r][j]) - shift[j];
    }
};

// Multiply each row of a patch by the square root of its weight.
template <class T>
INLINE void apply_root_weights(const Table& table, int64 row, T (&patch)[4][4]) {
    if (!table.has_weights) return;
    T weights[4];
    load_weights(table, row, weights);
    EACH(r, 4) {
        const T root = sqrt(weights[r]);
        EACH(j, 4) patch[r][j] *= root;
    }
}

// The position of patch number `item` in a window of `quad_count` quads that is `depth` patches
// deep. Consecutive items follow memory, so that loads coalesce: they run across the first
// `row_major_quads` quads, and then down each of the others. A target beside a row-major table thus
// gets warps of its own, and does not make the table's warps diverge.
struct PatchIndex {
    int quad, row;

    INLINE PatchIndex(int item, int quad_count, int row_major_quads, int depth) {
        const int across = row_major_quads < quad_count ? row_major_quads : quad_count;
        const bool is_row_major = item < across * depth;
        const unsigned length = is_row_major ? across : depth;
        const unsigned major = item / length, minor = item % length;
        quad = is_row_major ? minor : major;
        row = 4 * (is_row_major ? major : minor);
    }
};

// What a reader must still subtract from a column of a tile that `copy_tile<T>` filled. Columns of
// dtype T are copied as they are. Others are shifted before they are converted, to keep their
// digits.
template <class T>
INLINE T get_tile_shift(const Table& table, int column) {
    const bool is_copied = column < table.column_count && table.columns[column].code == CODE<T>;
    return is_copied ? T(table.get_shift(column)) : 0;
}

// Start to copy `row_count` rows of `quad_count` quads to tile[row * pitch + column], with all the
// block's threads. `row_count` is a multiple of 4, and `tile` and `pitch` are aligned to 16 bytes.
// The tile is complete after `commit_copies`, `wait_for_copies` and a barrier. Rows past the
// table's end equal `get_tile_shift`, so they are 0 once shifted.
template <class T>
INLINE void copy_tile(
    const Table& table, int first_quad, int quad_count, int64 first_row, int row_count, T* tile,
    int pitch
) {
    int dense_quads = table.dense_code == CODE<T> ? table.dense_quads - first_quad : 0;
    if (dense_quads < 0 || first_row + row_count > table.row_count) dense_quads = 0;
    if (dense_quads > quad_count) dense_quads = quad_count;
    if (dense_quads) {
        const unsigned vectors = dense_quads * 4 / Vector<T>::size;
        const unsigned across = vectors < blockDim.x ? vectors : blockDim.x;
        const int depth = blockDim.x / across, thread_row = threadIdx.x / across;
        const char* corner =
            table.dense_address + first_row * table.dense_stride + 4 * first_quad * sizeof(T);
        for (unsigned v = threadIdx.x % across; v < vectors && thread_row < depth; v += across) {
            const char* source = corner + thread_row * table.dense_stride + 16 * v;
            T* target = tile + thread_row * pitch + v * Vector<T>::size;
            for (int r = thread_row; r < row_count; r += depth) {
                copy_async<16>(target, source);
                source += depth * table.dense_stride, target += depth * pitch;
            }
        }
    }

    // A thread's four rows are `depth` apart, so that adjacent threads use different banks.
    const int depth = row_count / 4, other_quads = quad_count - dense_quads;
    NO_UNROLL
    for (int item = threadIdx.x; item < other_quads * depth; item += blockDim.x) {
        const PatchIndex index(
            item, other_quads, table.row_major_quads - first_quad - dense_quads, depth
        );
        const int64 row = first_row + index.row / 4;
        NO_UNROLL
        for (int j = 4 * (dense_quads + index.quad); j < 4 * (dense_quads + index.quad + 1); ++j) {
            const Column column = table.columns[4 * first_quad + j];
            T* target = tile + index.row / 4 * pitch + j;
            if (column.code == CODE<T>) {
                EACH(r, 4) {
                    const char* source = column.address + (row + r * depth) * column.stride;
                    if (row + r * depth < table.row_count)
                        copy_async<sizeof(T)>(target + r * depth * pitch, source);
                    else target[r * depth * pitch] = T(table.get_shift(4 * first_quad + j));
                }
            } else {
                T values[4];
                load_column(
                    column, table.get_shift(4 * first_quad + j), row, depth, table.row_count, values
                );
                EACH(r, 4) target[r * depth * pitch] = values[r];
            }
        }
    }
}
