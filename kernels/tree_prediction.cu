// Instances: sum_leaf_values<float> sum_leaf_values<double> find_leaves
// Headers: windows.cuh

// Routes rows through trees. A thread takes one row, and descends several trees at a time, so that
// the loads of their nodes overlap.

constexpr int MISSING_GOES_LEFT = 1, IS_CATEGORICAL = 2, FLAG_BITS = 2, TREES = 4;

// `TreeEnsemble` documents the fields. One vector load reads a node.
struct alignas(16) Node {
    double threshold;
    int feature;
    unsigned left_child_and_flags;
};

struct Trees {
    const Node* nodes;
    const int64* tree_starts;
    const int* tree_outputs;
    const double* values;
    const int64* category_starts;
    const unsigned* category_words;
    const double* baseline;
    double divisor;
    int64 tree_count, value_count, output_count;
};

// A row, whose first `cached_count` values are in shared memory, at one bank for each thread.
struct Row {
    const Table& table;
    int64 index;
    int cached_count;
    double* cache;

    INLINE Row(const Table& table, int64 index, int cached_count)
        : table(table),
          index(index),
          cached_count(cached_count),
          cache(get_shared_memory<double>() + threadIdx.x) {
        NO_UNROLL
        for (int column = 0; column < cached_count; ++column)
            cache[column * blockDim.x] = load_value(table.columns[column], index, table.row_count);
    }

    INLINE double get_value(int column) const {
        if (column < cached_count) return cache[column * blockDim.x];
        return load_value(table.columns[column], index, table.row_count);
    }
};

INLINE bool goes_left(const Trees& trees, const Node& node, double value) {
    if (node.left_child_and_flags & IS_CATEGORICAL) {
        const int64* starts = trees.category_starts + int64(node.threshold);
        if (value >= 0 && value < 32 * (starts[1] - starts[0]) && value == int64(value))
            return trees.category_words[starts[0] + int64(value) / 32] >> int64(value) % 32 & 1;
    } else if (!isnan(value)) {
        return value <= node.threshold;
    }
    return node.left_child_and_flags & MISSING_GOES_LEFT;
}

// Call visit(tree, its first node, the index of the row's leaf in it) for each tree, in order.
template <class Visit>
INLINE void visit_leaves(const Trees& trees, const Row& row, Visit visit) {
    for (int64 first_tree = 0; first_tree < trees.tree_count; first_tree += TREES) {
        int64 roots[TREES];
        unsigned indices[TREES] = {};
        EACH(t, TREES) roots[t] = trees.tree_starts[min(first_tree + t, trees.tree_count - 1)];
        for (bool is_descending = true; is_descending;) {
            is_descending = false;
            Node nodes[TREES];
            EACH(t, TREES) nodes[t] = trees.nodes[roots[t] + indices[t]];
            EACH(t, TREES)
                if (nodes[t].feature >= 0) {
                    is_descending = true;
                    indices[t] = (nodes[t].left_child_and_flags >> FLAG_BITS)
                        + !goes_left(trees, nodes[t], row.get_value(nodes[t].feature));
                }
        }
        EACH(t, TREES)
            if (first_tree + t < trees.tree_count) visit(first_tree + t, roots[t], indices[t]);
    }
}

template <class T>
INLINE T& get_element(const StridedArray& array, int64 row, int64 column) {
    return *reinterpret_cast<T*>(
        array.address + row * array.row_stride + column * array.column_stride
    );
}

// With several outputs, scratch[output][the thread's index in the grid] holds their running sums.
template <class T>
KERNEL sum_leaf_values(
    const Table table, const Trees trees, int cached_count, const StridedArray out,
    double* __restrict__ scratch
) {
    const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64 thread_count = int64(gridDim.x) * blockDim.x;
    const bool is_single = trees.output_count == 1;
    for (int64 index = thread; index < table.row_count; index += thread_count) {
        double sum = trees.baseline[0];
        for (int64 j = 0; !is_single && j < trees.output_count; ++j)
            scratch[j * thread_count + thread] = trees.baseline[j];
        const Row row(table, index, cached_count);
        visit_leaves(trees, row, [&](int64 tree, int64 root, unsigned leaf) {
            const double* values = trees.values + (root + leaf) * trees.value_count;
            if (is_single) sum += values[0];
            for (int64 j = 0; !is_single && j < trees.value_count; ++j)
                scratch[(trees.tree_outputs[tree] + j) * thread_count + thread] += values[j];
        });
        for (int64 j = 0; j < trees.output_count; ++j) {
            get_element<T>(out, index, j) =
                (is_single ? sum : scratch[j * thread_count + thread]) / trees.divisor;
        }
    }
}

KERNEL find_leaves(const Table table, const Trees trees, int cached_count, const StridedArray out) {
    for (int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x; index < table.row_count;
         index += int64(gridDim.x) * blockDim.x) {
        const Row row(table, index, cached_count);
        visit_leaves(trees, row, [&](int64 tree, int64, unsigned leaf) {
            get_element<int64>(out, index, tree) = leaf;
        });
    }
}
