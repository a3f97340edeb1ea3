// Instances: find_splits
// Headers: tree_nodes.cuh

// The split search that `TreeGrowthKernels.find_splits` defines. A block takes one node, and its
// warps divide the columns. Inexact products use `__dmul_rn`, which is never fused with a sum.

constexpr int WARPS = THREADS / 32;
constexpr double MIN_HESSIAN = 1e-3, MIN_CATEGORY_SUPPORT = 10;

struct SplitRules {
    double gradient_unit, hessian_unit, l2_regularization, min_leaf_rows;
};

struct HistogramLayout {
    const int64* starts;
    const bool* is_categorical;
    const signed char* monotonic_signs;
    int64 column_count;
};

// Cumulative sums of gradients, Hessians and rows.
struct Cells {
    const double* first;
    int64 channel_stride;

    INLINE double get_sum(int channel, int index) const {
        return first[channel * channel_stride + index];
    }
    INLINE double get_bin_sum(int channel, int index) const {
        return get_sum(channel, index) - (index ? get_sum(channel, index - 1) : 0);
    }
};

struct CategoryScratch {
    double candidates[3][256];
    unsigned char order[256];
};

// One warp's search. `node` is the warp's own copy, in shared memory, with its best split so far.
struct Search {
    const SplitRules& rules;
    Node& node;
    int lane;

    INLINE double compute_value(double gradient, double hessian) const {
        const double value = -gradient / (hessian + rules.l2_regularization + 1e-15);
        const double raised = value < node.lower ? node.lower : value;
        return raised > node.upper ? node.upper : raised;
    }

    // Try the left sums `cells[i] + extra`. Return the i that beats the node's gain, or -1.
    INLINE int improve_split(
        const Cells& cells, int count, const double (&extra)[3], int sign, int column
    ) const {
        const double node_loss = __dmul_rn(node.sums[0] * rules.gradient_unit, node.value);
        double best_gain = node.gain;
        int best = -1;
        for (int i = lane; i < count; i += 32) {
            double sums[3];
            EACH(channel, 3) sums[channel] = cells.get_sum(channel, i) + extra[channel];
            const double left_gradient = sums[0] * rules.gradient_unit;
            const double left_hessian = sums[1] * rules.hessian_unit;
            const double right_gradient = (node.sums[0] - sums[0]) * rules.gradient_unit;
            const double right_hessian = (node.sums[1] - sums[1]) * rules.hessian_unit;
            const double left = compute_value(left_gradient, left_hessian);
            const double right = compute_value(right_gradient, right_hessian);
            const bool is_valid = sums[2] >= rules.min_leaf_rows
                && sums[2] <= node.sums[2] - rules.min_leaf_rows && left_hessian >= MIN_HESSIAN
                && right_hessian >= MIN_HESSIAN && (right - left) * sign >= 0;
            const double gain =
                node_loss - __dmul_rn(left_gradient, left) - __dmul_rn(right_gradient, right);
            if (is_valid && gain > best_gain) best_gain = gain, best = i;
        }
        if (!__any_sync(ALL_LANES, best >= 0)) return -1;
        EACH(level, 5) {
            const double gain = __shfl_xor_sync(ALL_LANES, best_gain, 1 << level);
            const int index = __shfl_xor_sync(ALL_LANES, best, 1 << level);
            if (gain > best_gain || (gain == best_gain && index < best))
                best_gain = gain, best = index;
        }
        if (lane == 0) {
            node.gain = best_gain, node.column = column;
            EACH(channel, 3)
                node.left_sums[channel] = cells.get_sum(channel, best) + extra[channel];
        }
        __syncwarp();
        return best;
    }

    INLINE void search_thresholds(const Cells& cells, int size, int sign, int column) const {
        const int has_missing = cells.get_bin_sum(2, size - 1) > 0;
        for (int missing_goes_left = 0; missing_goes_left <= has_missing; ++missing_goes_left) {
            double extra[3];
            EACH(channel, 3)
                extra[channel] = missing_goes_left ? cells.get_bin_sum(channel, size - 1) : 0;
            const int best =
                improve_split(cells, size - 1 - missing_goes_left, extra, sign, column);
            if (best < 0) continue;
            if (lane == 0) node.bin = best;
            node.left_bins[lane] = ((1 << min(max(best + 1 - 8 * lane, 0), 8)) - 1)
                | (missing_goes_left && lane == MISSING_BIN / 8) << MISSING_BIN % 8;
        }
    }

    // Set `scratch.order` to the bins with enough rows, by their means, and return their number.
    INLINE int sort_categories(const Cells& cells, int size, CategoryScratch& scratch) const {
        const double rows_per_hessian = node.sums[2] / (node.sums[1] * rules.hessian_unit);
        double* means = scratch.candidates[0];
        for (int bin = lane; bin < size; bin += 32) {
            const double hessian = cells.get_bin_sum(1, bin) * rules.hessian_unit;
            const double gradient = cells.get_bin_sum(0, bin) * rules.gradient_unit;
            means[bin] = hessian * rows_per_hessian >= MIN_CATEGORY_SUPPORT
                ? gradient / (hessian + MIN_CATEGORY_SUPPORT)
                : get_infinity();
        }
        __syncwarp();
        int used_count = 0;
        for (int bin = lane; bin < size; bin += 32) {
            if (means[bin] == get_infinity()) continue;
            int rank = 0;
            for (int other = 0; other < size; ++other)
                rank += other < bin ? means[other] <= means[bin] : means[other] < means[bin];
            scratch.order[rank] = bin, ++used_count;
        }
        __syncwarp();
        return __shfl_sync(ALL_LANES, scan_warp(used_count), 31);
    }

    INLINE void search_categories(
        const Cells& cells, int size, CategoryScratch& scratch, int column
    ) const {
        const int used_count = sort_categories(cells, size, scratch);
        for (int is_reversed = 0; is_reversed < 2 && used_count > 1; ++is_reversed) {
            const int count = (used_count + 1) / 2 - is_reversed;
            const auto get_bin = [&](int i) {
                return int(scratch.order[is_reversed ? used_count - 1 - i : i]);
            };
            for (int channel = 0; channel < 3; ++channel) {
                double total = 0;
                for (int i = lane; i - lane < count; i += 32) {
                    total += scan_warp(i < count ? cells.get_bin_sum(channel, get_bin(i)) : 0);
                    scratch.candidates[channel][i] = total;
                    total = __shfl_sync(ALL_LANES, total, 31);
                }
            }
            __syncwarp();
            const int best = improve_split({scratch.candidates[0], 256}, count, {}, 0, column);
            int mask = 0;
            for (int i = 0; i <= best; ++i) {
                const int bin = get_bin(i) == size - 1 ? MISSING_BIN : get_bin(i);
                mask |= (bin / 8 == lane) << bin % 8;
            }
            if (best >= 0) node.left_bins[lane] = mask;
            if (best >= 0 && lane == 0) node.bin = 0;
            __syncwarp();
        }
    }
};

// nodes[2 i] had its histogram built, and nodes[2 i + 1] is its sibling. Each warp has a
// `CategoryScratch` in shared memory if any column is categorical.
KERNEL find_splits(
    double* histograms, const HistogramLayout layout, const SplitRules rules, Node* nodes,
    const bool* __restrict__ is_allowed
) {
    __shared__ Node warp_nodes[WARPS];
    Node& result = nodes[blockIdx.x];
    if (!result.is_splittable) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (lane == 0) warp_nodes[warp] = result, warp_nodes[warp].gain = 0;
    __syncwarp();
    const Search search{rules, warp_nodes[warp], lane};
    const int64 cell_count = layout.starts[layout.column_count];
    double* histogram = histograms + 3 * cell_count * result.slot;
    const double* built = histograms + 3 * cell_count * nodes[blockIdx.x & ~1].slot;
    for (int column = warp; column < layout.column_count; column += WARPS) {
        const int64 start = layout.starts[column];
        const int size = layout.starts[column + 1] - start;
        for (int cell = lane; blockIdx.x % 2 && cell < size; cell += 32) {
            double differences[3];
            EACH(channel, 3) {
                const int64 element = channel * cell_count + start + cell;
                differences[channel] = histogram[element] - built[element];
            }
            EACH(channel, 3) histogram[channel * cell_count + start + cell] = differences[channel];
        }
        __syncwarp();
        if (is_allowed && !is_allowed[blockIdx.x * layout.column_count + column]) continue;
        const Cells cells{histogram + start, cell_count};
        if (layout.is_categorical[column])
            search.search_categories(
                cells, size, get_shared_memory<CategoryScratch>()[warp], column
            );
        else search.search_thresholds(cells, size, layout.monotonic_signs[column], column);
    }
    __syncthreads();
    if (threadIdx.x) return;
    const Node* best = warp_nodes;
    for (const Node* node = warp_nodes + 1; node < warp_nodes + WARPS; ++node) {
        if (node->gain > best->gain || (node->gain == best->gain && node->column < best->column))
            best = node;
    }
    result = *best;
}
