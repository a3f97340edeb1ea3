// The nodes of a growing tree, and their rows. `devices/kernel_api/trees.py` documents the fields.

constexpr int MISSING_BIN = 255;

struct Node {
    double sums[3], value, lower, upper, gain, left_sums[3];
    unsigned char left_bins[32];
    int column, bin, left, parent, depth, slot;
    uint64 path_key;
    bool is_splittable;
};

// The positions of a node's rows, in any order.
struct Segment {
    int64 start, stop;
};

// `rows` has two halves, and a partition moves a node's rows to the same range of the other half.
// The root's rows are in order, at implicit positions after both halves.
struct RowIndex {
    unsigned* rows;
    Segment* segments;
    int64 row_count;

    INLINE int64 get_row(int64 position) const {
        return position < 2 * row_count ? rows[position] : position - 2 * row_count;
    }
};

// The rows of some nodes, concatenated, each followed by `node_cost` positions without a row. Node
// i starts at offsets[i]. Thread blocks take equal ranges, so the host needs no node's size.
struct NodeRanges {
    const int* node_indices;
    int64* offsets;
    int64 node_count, node_cost;

    // Call visit(i, start, stop, is_owner) for each node in the block's range, with the positions
    // of the block's rows. One block owns each node, even an empty one: that in which it starts.
    template <class Visit>
    INLINE void visit_block_range(const RowIndex& index, Visit visit) const {
        const int64 total = offsets[node_count];
        const int64 begin = total * blockIdx.x / gridDim.x;
        const int64 end = total * (blockIdx.x + 1) / gridDim.x;
        int i = 0;
        for (int span = node_count; span > 1; span -= span / 2)
            i += offsets[i + span / 2] <= begin ? span / 2 : 0;
        for (; begin < end && offsets[i] < end; ++i) {
            const Segment segment = index.segments[node_indices[i]];
            const int64 start = segment.start + max(begin - offsets[i], int64(0));
            const int64 stop = min(segment.start + end - offsets[i], segment.stop);
            visit(i, start, stop, offsets[i] >= begin);
        }
    }
};

// Return the sum of `value` over this lane and the lower ones.
template <class T>
INLINE T scan_warp(T value) {
    EACH(level, 5) {
        const T lower = __shfl_up_sync(ALL_LANES, value, 1 << level);
        if (threadIdx.x % 32 >= 1 << level) value += lower;
    }
    return value;
}

// Add to the low word of a 64-bit counter, and return the carry. Atomic additions in shared memory
// are native only for 32 bits.
INLINE unsigned add_low_word(unsigned* word, unsigned value) {
    return atomicAdd(word, value) > ~value;
}
