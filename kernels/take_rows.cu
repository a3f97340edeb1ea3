// Instances: take_rows<4> take_rows<8> take_rows<16>
// Headers: windows.cuh

// Copies the rows of a split or a fold.

template <int BYTES>
struct alignas(BYTES) Word {
    unsigned bits[BYTES / 4];
};

// out[r] = source[indices[r]], where both arrays are viewed as words of BYTES.
template <int BYTES>
KERNEL take_rows(
    int window, const StridedArray out, const StridedArray source, const int64* __restrict__ indices
) {
    const WindowThread thread(window, out.column_count);
    if (!thread.is_active) return;
    const char* column = source.address + thread.column * source.column_stride;
    for (int64 row = thread.first_row; row < out.row_count; row += thread.batch_step) {
        int64 source_rows[BATCH_ROWS];
        Word<BYTES> words[BATCH_ROWS];
        EACH(r, BATCH_ROWS)
            source_rows[r] = indices[min(row + r * thread.row_step, out.row_count - 1)];
        EACH(r, BATCH_ROWS)
            words[r] = *as_global<Word<BYTES>>(column + source_rows[r] * source.row_stride);
        out.store(thread, row, words);
    }
}
