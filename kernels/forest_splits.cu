// Instances: search_forest_nodes
// Headers: forest_nodes.cuh

// The value and the best split of each node of a level. A warp takes one node, and one feature at a
// time. It lists the bins that have rows, makes their cells cumulative, and gives each lane a
// split.

// The block's shared memory. The histogram's cells follow, and are 0 between features.
struct Scratch {
    double category_keys[BIN_COUNT];
    unsigned char bins[BIN_COUNT], sorted_bins[BIN_COUNT];
};

// All lanes have the same copy of `node`, whose `gain` holds the best score during the search.
struct NodeSearch : MeasuredNode {
    Node node;
    const uint64* totals;
    uint64* left_bins;
    Scratch& scratch = *get_shared_memory<Scratch>();
    uint64* cells = reinterpret_cast<uint64*>(&scratch + 1);
    const int lane = threadIdx.x, width = settings.cell_width;

    INLINE NodeSearch(const Settings& settings, const Level& level, int64 index, uint64* left_bins)
        : MeasuredNode(settings, level, index),
          node(level.nodes[index]),
          totals(level.totals + index * (settings.cell_width + settings.channel_count)),
          left_bins(left_bins) {}

    INLINE double get_total(int k) const { return dequantize(totals[1 + k]); }
    INLINE double get_cell(int bin, int i) const { return dequantize(cells[bin * width + i]); }

    INLINE double get_scale(int k) const {
        if (settings.is_one_hot) return 1;
        const double length = get_length(k);
        return settings.criterion == POISSON ? length : multiply(length, length);
    }

    template <class GetSum>
    INLINE double compute_log_likelihood(GetSum get_sum, double side_weight) const {
        const auto compute_x_log_x = [](double x) { return multiply(x, compute_log(max(x, 1.0))); };
        double score = 0;
        if (settings.criterion == POISSON) {
            for (int k = 0; k < settings.channel_count; ++k) {
                const double logarithm = compute_log(max(get_sum(k) / side_weight, MIN_RANGE));
                score += multiply(multiply(get_scale(k), get_sum(k)), logarithm);
            }
            return score;
        }
        for (int k = 0; k < settings.channel_count; ++k) score += compute_x_log_x(get_sum(k));
        if (!settings.is_one_hot) score += compute_x_log_x(side_weight - get_sum(0));
        return score - multiply(settings.target_count, compute_x_log_x(side_weight));
    }

    // Set the node's value and impurity, and return its log-likelihood if the criterion has one.
    INLINE double set_value(double* value) {
        double impurity = 0, log_likelihood = 0;
        for (int k = 0; k < settings.channel_count; ++k) {
            const double mean = get_total(k) / weight;
            double bounded = mean, second_moment = mean;
            if (!settings.is_one_hot) {
                const double unbounded = get_minimum(k) == get_maximum(k)
                    ? get_minimum(k)
                    : get_origin(k) + multiply(get_length(k), mean);
                bounded = min(max(unbounded, node.lower_bound), node.upper_bound);
                second_moment = dequantize(totals[width + k]) / weight;
            }
            if (lane == 0) value[k] = bounded;
            const double squared_mean = settings.criterion == POISSON ? 0 : multiply(mean, mean);
            if (settings.criterion != ENTROPY)
                impurity += multiply(get_scale(k), second_moment - squared_mean);
        }
        if (settings.criterion != SQUARED_ERROR) {
            log_likelihood = compute_log_likelihood([&](int k) { return get_total(k); }, weight);
            impurity -= log_likelihood / weight;
        }
        node.weight = weight, node.impurity = multiply(max(impurity, 0.0), settings.impurity_scale);
        return log_likelihood;
    }

    // Search the feature whose histogram is in `cells`, and return whether it varies in the node.
    INLINE bool search_feature(int feature, int kind) {
        const int count = list_bins();
        if (count > 1) {
            const bool has_missing = scratch.bins[count - 1] == MISSING_BIN;
            const bool is_categorical = kind == CATEGORICAL;
            if (is_categorical) sort_categories(count);
            const unsigned char* order = is_categorical ? scratch.sorted_bins : scratch.bins;
            accumulate_cells(order, count);
            for (int pass = 0; pass < 1 + (has_missing && !is_categorical); ++pass) {
                const int last = scan_bins(order, count, pass, is_categorical ? 0 : kind);
                if (last < 0) continue;
                node.feature = feature, node.is_categorical = is_categorical;
                node.last_left_bin = order[last], node.first_right_bin = order[last + 1];
                if (has_missing) node.missing_goes_left = pass;
                if (is_categorical) set_left_bins(order, last, count);
            }
        }
        __syncwarp();
        for (int i = lane; i < count; i += 32)
            for (int k = 0; k < width; ++k) cells[scratch.bins[i] * width + k] = 0;
        __syncwarp();
        return count > 1;
    }

    // Convert the best score to a gain, and make the node a leaf if that is too small.
    INLINE void finish_split(double log_likelihood) {
        const double gain = settings.criterion == SQUARED_ERROR
            ? multiply(node.gain / weight, settings.channel_count == 1 ? get_scale(0) : 1)
            : node.gain - log_likelihood;
        node.gain = multiply(max(gain, 0.0), settings.impurity_scale);
        if (node.gain < settings.min_gain) node.feature = LEAF;
    }

    INLINE int list_bins() {
        int count = 0;
        __syncwarp();
        for (int bin = lane; bin < BIN_COUNT; bin += 32) {
            const bool has_rows = cells[bin * width];
            const unsigned lanes = __ballot_sync(ALL_LANES, has_rows);
            if (has_rows) scratch.bins[count + __popc(lanes & ((1u << lane) - 1))] = bin;
            count += __popc(lanes);
        }
        __syncwarp();
        return count;
    }

    // Sort the bins stably, by the mean of the channel whose means differ most between them.
    INLINE void sort_categories(int count) {
        int channel = 0;
        double max_spread = 0;
        for (int k = 0; k < settings.channel_count && settings.channel_count > 1; ++k) {
            double spread = 0;
            for (int i = 0; i < count; ++i) {
                const double sum = get_cell(scratch.bins[i], 1 + k);
                spread += multiply(sum, sum) / get_cell(scratch.bins[i], 0);
            }
            spread = multiply(spread - multiply(get_total(k), get_total(k)) / weight, get_scale(k));
            if (spread > max_spread) channel = k, max_spread = spread;
        }
        double* keys = scratch.category_keys;
        for (int i = lane; i < count; i += 32)
            keys[i] = get_cell(scratch.bins[i], 1 + channel) / get_cell(scratch.bins[i], 0);
        __syncwarp();
        for (int i = lane; i < count; i += 32) {
            int rank = 0;
            for (int j = 0; j < count; ++j) rank += j < i ? keys[j] <= keys[i] : keys[j] < keys[i];
            scratch.sorted_bins[rank] = scratch.bins[i];
        }
        __syncwarp();
    }

    INLINE void accumulate_cells(const unsigned char* order, int count) {
        for (int first = 0; first < count; first += 32) {
            const int i = first + lane, length = min(count - first, 32);
            for (int k = 0; k < width; ++k) {
                uint64 sum = i < count ? cells[order[i] * width + k] : 0;
                for (int distance = 1; distance < length; distance *= 2) {
                    const uint64 lower = __shfl_up_sync(ALL_LANES, sum, distance);
                    if (lane >= distance) sum += lower;
                }
                if (first) sum += cells[order[first - 1] * width + k];
                if (i < count) cells[order[i] * width + k] = sum;
            }
            __syncwarp();
        }
    }

    // Return a split's score, or -inf if it is not allowed. `get_left(i)` is the left cell.
    template <class GetLeft>
    INLINE double score_split(GetLeft get_left, int direction, double& child_bound) const {
        const double left_weight = get_left(0), right_weight = weight - left_weight;
        bool is_allowed = min(left_weight, right_weight) >= settings.min_leaf_weight;
        if (settings.count_offset) {
            const double left_rows = get_left(settings.count_offset);
            is_allowed &= min(left_rows, node.row_count - left_rows) >= settings.min_samples_leaf;
        }
        const auto get_left_sum = [&](int k) { return get_left(1 + k); };
        const auto get_right_sum = [&](int k) { return get_total(k) - get_left(1 + k); };
        double score = 0;
        for (int k = 0; k < settings.channel_count; ++k) {
            const double left = get_left_sum(k), right = get_right_sum(k);
            const double difference = multiply(left, right_weight) - multiply(right, left_weight);
            const double scale = settings.channel_count > 1 ? get_scale(k) : 1;
            score += multiply(multiply(difference, difference), scale);
            is_allowed &= settings.criterion != POISSON || min(left, right) > 0;
        }
        score = settings.criterion == SQUARED_ERROR
            ? score / multiply(left_weight, right_weight)
            : compute_log_likelihood(get_left_sum, left_weight)
                + compute_log_likelihood(get_right_sum, right_weight);
        if (direction) {
            const double origin = get_origin(0), length = get_length(0);
            const double left = origin + multiply(length, get_left_sum(0) / left_weight);
            const double right = origin + multiply(length, get_right_sum(0) / right_weight);
            is_allowed &= direction * (right - left) >= 0 && node.lower_bound <= min(left, right)
                && max(left, right) <= node.upper_bound;
            child_bound = (left + right) / 2;
        }
        return is_allowed ? score : -get_infinity();
    }

    // Return the last left index in `order` of the first split with the best score, if that beats
    // `node.gain`, or else -1. With `adds_missing`, the last bin of `order` also goes left.
    INLINE int scan_bins(const unsigned char* order, int count, bool adds_missing, int direction) {
        const int split_count = count - 1 - adds_missing;
        int best_last = -1;
        for (int first = 0; first < split_count; first += 32) {
            const int bin = order[min(first + lane, split_count - 1)];
            const auto get_left = [&](int i) {
                if (!adds_missing) return get_cell(bin, i);
                return get_cell(bin, i)
                    + (get_cell(MISSING_BIN, i) - get_cell(order[count - 2], i));
            };
            double child_bound = 0;
            const double score = score_split(get_left, direction, child_bound);
            if (!__any_sync(ALL_LANES, score > node.gain)) continue;
            node.gain = max_warp(score);
            const int best_lane = __ffs(__ballot_sync(ALL_LANES, score == node.gain)) - 1;
            node.missing_goes_left = __shfl_sync(ALL_LANES, 2 * get_left(0), best_lane) > weight;
            if (direction) node.child_bound = __shfl_sync(ALL_LANES, child_bound, best_lane);
            best_last = first + best_lane;
        }
        return best_last;
    }

    // Categories that the node lacks go in the direction of missing values.
    INLINE void set_left_bins(const unsigned char* order, int last, int count) {
        for (int i = 0; i <= last; ++i) node.missing_goes_left |= order[i] == MISSING_BIN;
        uint64 word = node.missing_goes_left ? ~0ull : 0;
        for (int i = 0; i < count; ++i)
            if ((i <= last) != node.missing_goes_left && order[i] / 64 == lane)
                word ^= 1ull << order[i] % 64;
        if (lane < BIN_COUNT / 64) left_bins[lane] = word;
    }
};

// Return the left child if `side` is 0, and else the right one. It has no rows yet.
INLINE Node create_child(const Node& node, int side, int feature_kind) {
    Node child = {};
    child.key = draw_bits(node.key, side), child.depth = node.depth + 1;
    child.feature = LEAF, child.first_row = node.first_row;
    child.lower_bound = node.lower_bound, child.upper_bound = node.upper_bound;
    if (feature_kind == (side ? 1 : -1)) child.lower_bound = node.child_bound;
    if (feature_kind == (side ? -1 : 1)) child.upper_bound = node.child_bound;
    return child;
}

// A small node builds its own histograms, and is always finished. A node with a slot has them for
// the positions [start, stop) of its order of features, and stays unfinished if none of these
// varies. `children[0]` is the tree's node `first_child`.
WARP_KERNEL search_forest_nodes(
    const Settings settings, const Level level, const Rows rows, int64 node_count,
    const signed char* __restrict__ feature_kinds, int64 start, int64 stop,
    const uint64* __restrict__ histograms, double* __restrict__ values, uint64* left_bins,
    Node* children, int64 first_child, Counters* counters
) {
    uint64* cells = reinterpret_cast<uint64*>(get_shared_memory<Scratch>() + 1);
    const int size = BIN_COUNT * settings.cell_width, lane = threadIdx.x;
    for (int i = lane; i < size; i += 32) cells[i] = 0;
    for (int64 index = blockIdx.x; index < node_count; index += gridDim.x) {
        const int slot = level.slots[index];
        if (slot == FINISHED_NODE) continue;
        NodeSearch search(settings, level, index, left_bins ? left_bins + 4 * index : nullptr);
        Node& node = search.node;
        const double log_likelihood = search.set_value(values + index * settings.channel_count);
        __syncwarp();
        if (search.is_splittable(node)) {
            const int64 limit = slot == SMALL_NODE ? settings.feature_count : stop;
            bool has_varied = false;
            node.gain = -get_infinity();
            for (int j = start; j < limit && (j < settings.max_features || !has_varied); ++j) {
                const int feature = draw_feature(node.key, j, settings.feature_count);
                if (slot == SMALL_NODE) {
                    const int end = node.first_row + node.row_count;
                    search.fill_histogram(rows, node.first_row, end, feature, cells);
                } else {
                    const uint64* source = histograms + (slot * (stop - start) + j - start) * size;
                    for (int i = lane; i < size; i += 32) cells[i] = source[i];
                }
                has_varied |= search.search_feature(feature, feature_kinds[feature]);
            }
            if (!has_varied && limit < settings.feature_count) {
                if (lane == 0) atomicAdd(&counters->unfinished_count, 1);
                continue;
            }
            search.finish_split(log_likelihood);
        }
        if (lane) continue;
        if (node.feature != LEAF) {
            const int left = atomicAdd(&counters->child_count, 2);
            EACH(side, 2)
                children[left + side] = create_child(node, side, feature_kinds[node.feature]);
            node.left_child = first_child + left;
        }
        level.nodes[index] = node, level.slots[index] = FINISHED_NODE;
    }
}
