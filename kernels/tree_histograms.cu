// Instances: build_histograms<8> build_histograms<32> add_partial_histograms
// Headers: tree_nodes.cuh

// The histograms of many nodes. Block (x, y) takes a range of their rows, and window y of WINDOW
// columns.
//
// A thread takes one row. In step s, lane l adds to column s ^ l, and a column's counters are in
// one bank of shared memory, so a window of 32 has no bank conflicts whatever the bins are.

constexpr int COUNT_BITS = 17, MAX_UNFLUSHED_ROWS = (1 << COUNT_BITS) - 1024;

// The gradient is high × 2³² + low with a signed low word, so that small gradients of either sign
// rarely touch the high one. The Hessian's high word is above the row count.
template <int WINDOW>
struct Counters {
    unsigned gradient_low[256][WINDOW], gradient_high[256][WINDOW];
    unsigned hessian_low[256][WINDOW], hessian_high_and_count[256][WINDOW];

    INLINE void clear() {
        for (int i = threadIdx.x; i < sizeof(Counters) / 16; i += blockDim.x)
            reinterpret_cast<Vector<unsigned>*>(this)[i] = {};
    }

    // `words` holds the row's bins, and is reordered.
    INLINE void add_row(
        unsigned (&words)[WINDOW / 4], int64 gradient, int64 hessian, int column_count
    ) {
        const int lane = threadIdx.x % WINDOW;
        // Registers cannot be indexed, so move word w ^ lane / 4 to index w.
        UNROLL
        for (int bit = 1; bit < WINDOW / 4; bit *= 2)
            EACH(w, WINDOW / 4)
                if (!(w & bit)) {
                    const unsigned first = words[w], second = words[w | bit];
                    words[w] = lane / 4 & bit ? second : first;
                    words[w | bit] = lane / 4 & bit ? first : second;
                }
        const unsigned low = gradient, high = gradient >> 32;
        const unsigned high_and_count = unsigned(hessian >> 32) << COUNT_BITS | 1;
        EACH(step, WINDOW) {
            const int column = step ^ lane, bin = words[step / 4] >> 8 * (column % 4) & 255;
            if (column >= column_count) continue;
            // With its sign bit flipped, a signed word carries as an unsigned one does.
            const unsigned previous = atomicAdd(&gradient_low[bin][column], low) ^ 1u << 31;
            const unsigned carry = add_low_word(&hessian_low[bin][column], hessian);
            if (const unsigned change = high + (previous > ~low))
                atomicAdd(&gradient_high[bin][column], change);
            atomicAdd(&hessian_high_and_count[bin][column], high_and_count + (carry << COUNT_BITS));
        }
    }

    // Write or add the cumulative sums to out[3][cell_count], with a warp for each column.
    INLINE void flush(
        const int64* starts, int column_count, int64 cell_count, bool adds, double* out
    ) const {
        for (int column = threadIdx.x / 32; column < column_count; column += blockDim.x / 32) {
            const int size = starts[column + 1] - starts[column];
            int64 totals[2] = {};
            for (int first = 0; first < size; first += 32) {
                const int cell = first + threadIdx.x % 32;
                const int bin = cell == size - 1 ? MISSING_BIN : cell;
                int64 sums[2] = {};
                if (cell < size) {
                    const uint64 word = hessian_high_and_count[bin][column];
                    sums[0] = int64(uint64(gradient_high[bin][column]) << 32)
                        + int(gradient_low[bin][column]);
                    sums[1] = (word >> COUNT_BITS << 32 | hessian_low[bin][column]) << COUNT_BITS
                        | word % (1 << COUNT_BITS);
                }
                EACH(k, 2) {
                    sums[k] = totals[k] + scan_warp(sums[k]);
                    totals[k] = __shfl_sync(ALL_LANES, sums[k], 31);
                }
                const int64 values[3] = {
                    sums[0], sums[1] >> COUNT_BITS, sums[1] % (1 << COUNT_BITS)
                };
                EACH(channel, 3)
                    if (cell < size) {
                        double& target = out[channel * cell_count + starts[column] + cell];
                        target = (adds ? target : 0) + values[channel];
                    }
            }
        }
    }
};

// A node's owner writes to its histogram. Another block writes to partials[x], and sets
// partial_slots[x], which is otherwise -1. bins[row][pitch] is padded to whole windows.
template <int WINDOW>
__global__ void __launch_bounds__(32 * WINDOW, 1) build_histograms(
    const RowIndex index, const NodeRanges ranges, const unsigned char* __restrict__ bins,
    int64 pitch, const float* __restrict__ gradients, const int64* __restrict__ starts,
    int total_column_count, const int* __restrict__ slots, bool adds, double* histograms,
    double* partials, int* partial_slots
) {
    struct alignas(WINDOW < 16 ? WINDOW : 16) Words {
        unsigned at[WINDOW / 4];
    };
    struct alignas(8) Pair {
        float gradient, hessian;
    };
    Counters<WINDOW>& counters = *get_shared_memory<Counters<WINDOW>>();
    const int first_column = blockIdx.y * WINDOW;
    const int column_count = min(total_column_count - first_column, WINDOW);
    const int64 cell_count = starts[total_column_count];
    int partial_slot = -1;
    ranges.visit_block_range(index, [&](int i, int64 start, int64 stop, bool is_owner) {
        if (!is_owner) partial_slot = slots[i];
        double* out = is_owner ? histograms + 3 * cell_count * slots[i]
                               : partials + 3 * cell_count * blockIdx.x;
        bool has_sums = is_owner && adds;
        do {
            counters.clear();
            __syncthreads();
            const int size = min(max(stop - start, int64(0)), int64(MAX_UNFLUSHED_ROWS));
            for (int item = threadIdx.x; item < size; item += blockDim.x) {
                const int64 row = index.get_row(start + item);
                const Pair pair = reinterpret_cast<const Pair*>(gradients)[row];
                Words words = *reinterpret_cast<const Words*>(bins + row * pitch + first_column);
                if (pair.hessian >= 0)
                    counters.add_row(words.at, pair.gradient, pair.hessian, column_count);
            }
            __syncthreads();
            counters.flush(starts + first_column, column_count, cell_count, has_sums, out);
            __syncthreads();
            has_sums = true, start += MAX_UNFLUSHED_ROWS;
        } while (start < stop);
    });
    if (threadIdx.x == 0 && blockIdx.y == 0) partial_slots[blockIdx.x] = partial_slot;
}

// Add the partials, of `size` values each, to their histograms. Those of one slot are consecutive,
// since every block's range is not empty, and block (x, y) takes the run that starts at y.
KERNEL add_partial_histograms(
    const double* __restrict__ partials, const int* __restrict__ partial_slots, int64 size,
    double* __restrict__ histograms
) {
    const int slot = partial_slots[blockIdx.y];
    const int64 element = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (slot < 0 || partial_slots[blockIdx.y - 1] == slot || element >= size) return;
    int stop = blockIdx.y;
    while (stop < gridDim.y && partial_slots[stop] == slot) ++stop;
    double sum = 0;
    for (int block = blockIdx.y; block < stop; ++block) sum += partials[block * size + element];
    histograms[slot * size + element] += sum;
}
