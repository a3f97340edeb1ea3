// The thread layout of kernels that compute each output value on its own.
//
// A thread keeps one output column, so whatever describes that column stays in its registers.
// Block (x, y) takes columns [x * window, (x + 1) * window) of every gridDim.y-th group of rows.
// Adjacent threads take adjacent columns, and then adjacent rows. Accesses thus coalesce in a
// row-major array if `window` is its width, and in a column-major array if `window` is 1.

// A thread has this many loads in flight.
constexpr int BATCH_ROWS = 8;

// Loads of 4 bytes saturate the memory only with 1,024 threads on a multiprocessor, or more.
#define WINDOW_KERNEL __global__ void __launch_bounds__(THREADS, 2 * BLOCKS_PER_SM)

struct WindowThread {
    int column, row_step;
    int64 first_row, batch_step;
    bool is_active;

    INLINE WindowThread(int window, int column_count) {
        column = blockIdx.x * window + threadIdx.x % window;
        row_step = THREADS / window;
        first_row = int64(blockIdx.y) * BATCH_ROWS * row_step + threadIdx.x / window;
        batch_step = int64(gridDim.y) * BATCH_ROWS * row_step;
        is_active = column < column_count && threadIdx.x < window * row_step;
    }

    INLINE bool has_full_batch(int64 row, int64 row_count) const {
        return row + (BATCH_ROWS - 1) * row_step < row_count;
    }

    // Load the full batch that starts at `row`, from a column whose dtype is Stored.
    template <class Stored>
    INLINE void load_batch(const Column& source, int64 row, Stored (&values)[BATCH_ROWS]) const {
        const char* address = source.address + row * source.stride;
        EACH(r, BATCH_ROWS)
            values[r] = *as_global<Stored>(address), address += row_step * source.stride;
    }
};

// A two-dimensional array, with strides in bytes. `windows.py` builds it.
struct StridedArray {
    char* address;
    int64 row_stride, column_stride, row_count, column_count;

    // Store N of a thread's rows from `row` on, as far as they lie inside the array.
    template <class T, int N>
    INLINE void store(
        const WindowThread& thread, int64 row, const T (&values)[N], bool is_full = false
    ) const {
        char* target = address + row * row_stride + thread.column * column_stride;
        EACH(r, N) {
            if (is_full || row + r * thread.row_step < row_count)
                *const_cast<T*>(as_global<T>(target)) = values[r];
            target += thread.row_step * row_stride;
        }
    }
};
