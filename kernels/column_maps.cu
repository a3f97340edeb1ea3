// Instances: fill_missing<float> fill_missing<double> multiply_terms<float> multiply_terms<double>
// Instances: look_up_codes<float> look_up_codes<double> look_up_codes<int> look_up_codes<int64>
// Headers: windows.cuh

// Imputation, category coding and polynomial terms, each in one read of the table. A kernel clears
// `is_valid` if it reads a value that the caller must report.

// Map a thread's full batches of a column whose dtype is Stored. Return the first row that is left.
template <class T, class Stored, class Map>
INLINE int64 map_full_batches(
    const WindowThread& thread, const Column& column, const StridedArray& out, Map map
) {
    int64 row = thread.first_row;
    NO_UNROLL
    for (; thread.has_full_batch(row, out.row_count); row += thread.batch_step) {
        Stored values[BATCH_ROWS];
        T results[BATCH_ROWS];
        thread.load_batch(column, row, values);
        EACH(r, BATCH_ROWS) results[r] = map(values[r]);
        out.store(thread, row, results, true);
    }
    return row;
}

// Write `map(value)` for a thread's rows, where the value is a float or a double. The common dtypes
// have their own loops: `load_column` costs 17 instructions a value, a third of what the memory
// hides.
template <class T, class Map>
INLINE void map_column(
    const WindowThread& thread, const Column column, const StridedArray& out, Map map
) {
    const auto map_integer = [&](auto value) { return map(double(value)); };
    const auto map_indicator = [&](int code) { return map(code == column.category ? 1.0f : 0.0f); };
    int64 row = thread.first_row;
    switch (column.code) {
        case F32: row = map_full_batches<T, float>(thread, column, out, map); break;
        case F64: row = map_full_batches<T, double>(thread, column, out, map); break;
        case I64: row = map_full_batches<T, int64>(thread, column, out, map_integer); break;
        case I32: row = map_full_batches<T, int>(thread, column, out, map_integer); break;
        case INDICATOR: row = map_full_batches<T, int>(thread, column, out, map_indicator);
    }
    constexpr int ROWS = BATCH_ROWS / 2;  // A whole batch would spill registers.
    for (; row < out.row_count; row += thread.batch_step) {
        NO_UNROLL
        for (int half = 0; half < 2; ++half) {
            const int64 start = row + half * ROWS * thread.row_step;
            double values[ROWS];
            T results[ROWS] = {};
            load_column(column, 0, start, thread.row_step, out.row_count, values);
            EACH(r, ROWS)
                if (start + r * thread.row_step < out.row_count) results[r] = map(values[r]);
            out.store(thread, start, results);
        }
    }
}

// Copy the table, with fills[j] for each missing value of column j: NaN, or markers[j]. Columns
// from `fill_count` on become 1 where the value is missing and 0 elsewhere. Infinity is invalid in
// a filled column.
template <class T>
WINDOW_KERNEL fill_missing(
    int window, const StridedArray out, const Table table, const double* __restrict__ markers,
    const double* __restrict__ fills, int fill_count, bool* is_valid
) {
    const WindowThread thread(window, out.column_count);
    if (!thread.is_active) return;
    const bool is_filled = thread.column < fill_count;
    const double marker = markers[thread.column];
    const T fill = is_filled ? fills[thread.column] : 1;
    bool has_infinity = false;
    map_column<T>(thread, table.columns[thread.column], out, [&](auto value) {
        const bool is_missing = isnan(value) || value == decltype(value)(marker);
        has_infinity |= !is_missing && !isfinite(value);
        return is_missing ? fill : is_filled ? T(value) : 0;
    });
    if (has_infinity && is_filled) *is_valid = false;
}

// In a lookup table, the entry of an integer that is not a label.
constexpr int NO_LABEL = -2;

// Maps one column's labels to the `entry_count` entries that start at word `entry_offset`. With a
// `label_offset` of -1, the entries belong to the integers from `first_label` on. Otherwise they
// belong to the ascending float64 labels that start at that word.
struct Lookup {
    double first_label, missing_code, unknown_code;
    int entry_count, entry_offset, label_offset;
    bool allows_missing, allows_unknown;

    INLINE int find_entry(double value, const int* words) const {
        if (label_offset < 0) {
            // Adding 2^52 leaves the nearest integer in the low bits, without a slow conversion.
            const double rounded = (value - first_label) + 0x1p52;
            const uint64 index =
                uint64(__double_as_longlong(rounded)) - __double_as_longlong(0x1p52);
            const bool is_label = index < entry_count && first_label + (rounded - 0x1p52) == value;
            return is_label ? words[entry_offset + int(index)] : NO_LABEL;
        }
        const double* labels = reinterpret_cast<const double*>(words + label_offset);
        int index = 0;
        NO_UNROLL
        for (int span = entry_count; span > 1; span -= span / 2) {
            index += labels[index + span / 2 - 1] < value ? span / 2 : 0;
        }
        return labels[index] == value ? words[entry_offset + index] : NO_LABEL;
    }
};

// Write the code of each value. Infinity is invalid, and so are the NaNs and unknown labels that
// the column's lookup does not allow. The lanes of a warp read different tables, which would
// serialize in the L1 cache, so the caller passes `shared_words` = all the words if they fit.
template <class T>
WINDOW_KERNEL look_up_codes(
    int window, const StridedArray out, const Table table, const Lookup* __restrict__ lookups,
    const int* words, int shared_words, bool* is_valid
) {
    if (shared_words) {
        int* copy = get_shared_memory<int>();
        for (int index = threadIdx.x; index < shared_words; index += THREADS)
            copy[index] = words[index];
        words = copy;
        __syncthreads();
    }
    const WindowThread thread(window, out.column_count);
    if (!thread.is_active) return;
    const Lookup lookup = lookups[thread.column];
    const T missing_code = T(lookup.missing_code), unknown_code = T(lookup.unknown_code);
    bool has_invalid = false;
    map_column<T>(thread, table.columns[thread.column], out, [&](double value) {
        const int entry = lookup.find_entry(value, words);
        if (entry != NO_LABEL) return T(entry);
        has_invalid |=
            isnan(value) ? !lookup.allows_missing : !(lookup.allows_unknown && isfinite(value));
        return isnan(value) ? missing_code : unknown_code;
    });
    if (has_invalid) *is_valid = false;
}

// Term 0 is the constant 1. Any other is a feature times the earlier term `cofactor`.
struct Term {
    int feature, cofactor;
};

// Write the terms `output_terms` of each row. NaN and infinity are invalid.
template <class T>
KERNEL multiply_terms(
    int window, const StridedArray out, const Table table, const Term* __restrict__ terms,
    const int* __restrict__ output_terms, bool* is_valid
) {
    const WindowThread thread(window, out.column_count);
    if (!thread.is_active) return;
    const int output_term = output_terms[thread.column];
    bool has_invalid = false;
    for (int64 row = thread.first_row; row < out.row_count; row += thread.batch_step) {
        const bool is_full = thread.has_full_batch(row, out.row_count);
        T products[BATCH_ROWS];
        EACH(r, BATCH_ROWS) products[r] = 1;
        for (int term = output_term; term; term = terms[term].cofactor) {
            const Column column = table.columns[terms[term].feature];
            T values[BATCH_ROWS];
            if (column.code == CODE<T> && is_full) thread.load_batch(column, row, values);
            else load_column(column, 0, row, thread.row_step, out.row_count, values);
            EACH(r, BATCH_ROWS) {
                has_invalid |= !isfinite(values[r]);
                products[r] *= values[r];
            }
        }
        if (is_full) out.store(thread, row, products, true);
        else out.store(thread, row, products);
    }
    if (has_invalid) *is_valid = false;
}
