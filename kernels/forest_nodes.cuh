// The nodes of one level of a random forest's tree, their rows and their sums.
// `devices/kernel_api/forests.py` documents the fields.
//
// The trees equal the CPU's to the last bit. So every expression here follows its counterpart in
// `devices/cpu/forests`, and `multiply` keeps a product from being fused with an addition.

[[maybe_unused]] constexpr int BIN_COUNT = 256, MISSING_BIN = 255, LEAF = -1, CATEGORICAL = 2;
[[maybe_unused]] constexpr double MIN_RANGE = 1e-300;
enum Criterion { SQUARED_ERROR, ENTROPY, POISSON };

// A kernel whose blocks are single warps.
#define WARP_KERNEL __global__ void __launch_bounds__(32, 16)

struct Settings {
    int64 criterion, is_one_hot, feature_count, target_count, channel_count, cell_width;
    int64 count_offset, max_features, max_depth, max_leaf_nodes, min_samples_split;
    int64 min_samples_leaf;
    double min_leaf_weight, min_gain, impurity_scale;
};

struct Node {
    uint64 key;
    int64 row_count;
    double weight, impurity, gain, lower_bound, upper_bound, child_bound;
    int first_row, depth, feature, left_child;
    unsigned char last_left_bin, first_right_bin;
    bool missing_goes_left, is_categorical;

    INLINE bool goes_left(const uint64* left_bins, int bin) const {
        if (is_categorical) return left_bins[bin / 64] >> bin % 64 & 1;
        return bin <= last_left_bin || (bin == MISSING_BIN && missing_goes_left);
    }
};

// The rows, grouped by node. The row at position i has the bins of row `indices[i]`.
struct Rows {
    const unsigned char* bins;
    int* indices;
    double *weights, *targets;
};

// A range of one node's positions, which one warp takes.
struct Task {
    int node, start, stop;
};

// A node's slot is the index of its histograms in global memory, or else one of these.
enum Slot { SMALL_NODE = -1, FINISHED_NODE = -2 };

struct Counters {
    int child_count, task_count, slot_count, unfinished_count;
};

// For each node, `measures` has its weight and then the keys of its targets' negated minima and of
// their maxima. `totals` has its cell and then each channel's term of the impurity.
struct Level {
    Node* nodes;
    int* slots;
    uint64 *measures, *totals;
    Task* tasks;
    int64 task_count;
};

INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }

INLINE double compute_log(double x) {
    const int64 bits = __double_as_longlong(x), exponent = (bits - 0x3fe6a09e667f3bcd) >> 52;
    const double mantissa = __longlong_as_double(bits - exponent * (1ll << 52));
    const double ratio = (mantissa - 1) / (mantissa + 1), square = multiply(ratio, ratio);
    double series = 0;
    EACH(i, 10) series = multiply(series, square) + 2.0 / (19 - 2 * i);
    return multiply(exponent, 0.6931471805599453) + multiply(ratio, series);
}

// Keys order as their values do, and are above 0.
INLINE uint64 encode_key(double value) {
    const int64 bits = __double_as_longlong(value);
    return bits < 0 ? ~uint64(bits) : uint64(bits) | 1ull << 63;
}

INLINE double decode_key(uint64 key) {
    return __longlong_as_double(key >> 63 ? key ^ 1ull << 63 : ~key);
}

template <class Combine>
INLINE double reduce_warp(double value, Combine combine) {
    EACH(level, 5) value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1 << level));
    return value;
}

INLINE double sum_warp(double value) {
    return reduce_warp(value, [](double a, double b) { return a + b; });
}

INLINE double max_warp(double value) {
    return reduce_warp(value, [](double a, double b) { return max(a, b); });
}

INLINE uint64 draw_bits(uint64 key, int index) {
    uint64 bits = key + uint64(index + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

// Return the entry at `position` of a node's Fisher-Yates shuffle. The warp follows it back through
// the swaps, so the permutation is never stored.
INLINE int draw_feature(uint64 key, int position, int64 feature_count) {
    const auto draw_partner = [&](int i) {
        return i + int((draw_bits(key, i + 2) >> 33) * (feature_count - i) >> 31);
    };
    int feature = draw_partner(position);
    for (int stop = position; stop > 0; stop -= 32) {
        const int i = stop - 1 - int(threadIdx.x), partner = i < 0 ? -1 : draw_partner(i);
        while (const unsigned lanes = __ballot_sync(ALL_LANES, partner == feature))
            feature = stop - __ffs(lanes);
    }
    return feature;
}

// Add to a counter in shared memory, where atomic additions are native only for 32 bits.
INLINE void add_to_counter(uint64* counter, uint64 value) {
    unsigned *words = reinterpret_cast<unsigned*>(counter), low = value, high = value >> 32;
    if (low) high += atomicAdd(words, low) > ~low;
    if (high) atomicAdd(words + 1, high);
}

// What a node's measures determine. Its sums are stored as integer multiples of `unit`.
struct MeasuredNode {
    const Settings& settings;
    const uint64* keys;
    double weight, unit, inverse_unit;

    INLINE MeasuredNode(const Settings& settings, const Level& level, int64 index)
        : settings(settings), keys(level.measures + index * (1 + 2 * settings.target_count) + 1) {
        weight = keys[-1];
        const int64 exponent = (__double_as_longlong(weight) >> 52) - 51;
        unit = __longlong_as_double(exponent << 52);
        inverse_unit = __longlong_as_double((2046 - exponent) << 52);
    }

    INLINE uint64 quantize(double sum) const { return int64(sum * inverse_unit); }
    INLINE double dequantize(uint64 count) const { return int64(count) * unit; }

    // Round to a grid on which sums up to the node's weight are exact.
    INLINE double round_term(double term) const { return term + 4 * weight - 4 * weight; }

    INLINE double get_minimum(int t) const { return -decode_key(keys[t]); }
    INLINE double get_maximum(int t) const { return decode_key(keys[settings.target_count + t]); }

    INLINE double get_origin(int t) const {
        return settings.criterion == POISSON ? 0 : get_minimum(t);
    }

    INLINE double get_length(int t) const { return max(get_maximum(t) - get_origin(t), MIN_RANGE); }

    INLINE bool is_splittable(const Node& node) const {
        bool is_constant = true;
        for (int t = 0; t < settings.target_count; ++t)
            is_constant &= get_minimum(t) == get_maximum(t);
        return !is_constant && node.depth < settings.max_depth
            && node.row_count >= settings.min_samples_split
            && weight >= 2 * settings.min_leaf_weight;
    }

    // Add the rows at the positions [start, stop) to a feature's histogram in shared memory.
    INLINE void fill_histogram(
        const Rows& rows, int start, int stop, int feature, uint64* cells
    ) const {
        for (int t = 0; t < settings.target_count; ++t) {
            const double origin = get_origin(t), inverse = 1 / get_length(t);
            for (int64 i = start + threadIdx.x; i < stop; i += 32) {
                const int bin = rows.bins[rows.indices[i] * settings.feature_count + feature];
                const double target = rows.targets[i * settings.target_count + t];
                const double row_weight = rows.weights[i];
                uint64* cell = cells + bin * settings.cell_width;
                const double amount = settings.is_one_hot
                    ? row_weight
                    : round_term(multiply(row_weight, multiply(target - origin, inverse)));
                add_to_counter(
                    cell + 1 + (settings.is_one_hot ? int(target) : t), quantize(amount)
                );
                if (t) continue;
                add_to_counter(cell, quantize(row_weight));
                if (settings.count_offset)
                    add_to_counter(cell + settings.count_offset, quantize(1));
            }
        }
    }
};
