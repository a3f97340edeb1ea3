// The sums that are kept for one group and one column. Each type has the same members:
//   start(output, cell)  sets the sums of no rows, where `cell` is group * column_count + column;
//   add(output, value, weight)  adds a row;
//   add_unchecked(output, value, weight)  does so in fewer instructions, if the value is finite and
//       has_origin(output) is true;
//   merge(other)  adds the sums of other rows.
// Its first FIELD_COUNT doubles are the fields of the result.

// A kernel takes this by value.
struct Output {
    double* sums;           // [field][group][column]. Kernels add to it.
    const double* origins;  // [group][column], or null.
    double lower_bound;
    int group_count, column_count;

    INLINE int64 get_cell(int group, int column) const {
        return int64(group) * column_count + column;
    }
};

// The sums of w and w x. A value below `lower_bound` makes the latter NaN.
struct alignas(16) Totals {
    static constexpr int FIELD_COUNT = 2;
    double weight_sum, total;

    INLINE void start(const Output&, int64) { weight_sum = total = 0; }

    INLINE bool has_origin(const Output&) const { return true; }

    INLINE void add(const Output& output, double value, double weight) {
        weight_sum += weight, total += weight * (weight > 0 ? value : 0);
        check_bound(output, value);
    }

    INLINE void add_unchecked(const Output& output, double value, double weight) {
        weight_sum += weight, total += weight * value;
        check_bound(output, value);
    }

    INLINE void check_bound(const Output& output, double value) {
        if (value < output.lower_bound) total = __longlong_as_double(0x7ff8000000000000);
    }

    INLINE void merge(const Totals& other) { weight_sum += other.weight_sum, total += other.total; }
};

// With d = x - origin: the sums of w, w d and w d^2 over the rows that have a value, and of w over
// the NaNs. Without `origins`, the origin is the first value, or 0 if that is infinite.
struct Moments {
    static constexpr int FIELD_COUNT = 5;
    double origin, weight_sum, total, squares, missing;

    INLINE void start(const Output& output, int64 cell) {
        origin = output.origins ? output.origins[cell] : 0;
        weight_sum = total = squares = missing = 0;
    }

    INLINE bool has_origin(const Output& output) const { return output.origins || weight_sum > 0; }

    INLINE void add(const Output& output, double value, double weight) {
        if (isnan(value)) missing += weight, weight = 0;
        if (!has_origin(output) & (weight > 0) & isfinite(value)) origin = value;
        add_unchecked(output, weight > 0 ? value : 0, weight);
    }

    INLINE void add_unchecked(const Output&, double value, double weight) {
        const double distance = value - origin, term = weight * distance;
        weight_sum += weight, total += term, squares += term * distance;
    }

    // The heavier side keeps its origin, which thus stays near the mean.
    INLINE void merge(Moments other) {
        const double common_origin = weight_sum < other.weight_sum ? other.origin : origin;
        move_origin(common_origin), other.move_origin(common_origin);
        weight_sum += other.weight_sum, total += other.total;
        squares += other.squares, missing += other.missing;
    }

    INLINE void move_origin(double new_origin) {
        if (weight_sum > 0 && origin != new_origin) {
            const double distance = origin - new_origin, new_total = total + weight_sum * distance;
            squares += distance * (total + new_total), total = new_total;
        }
        origin = new_origin;
    }
};

// With d = x - origin: the sums of w d^k for k from 0 to 4, the sum of w over the NaNs, the minimum
// and the maximum. It needs `origins`.
struct Powers {
    static constexpr int FIELD_COUNT = 8;
    double powers[5], missing, minimum, maximum, origin;

    INLINE void start(const Output& output, int64 cell) {
        EACH(k, 5) powers[k] = 0;
        minimum = get_infinity(), maximum = -get_infinity();
        missing = 0, origin = output.origins[cell];
    }

    INLINE bool has_origin(const Output&) const { return true; }

    INLINE void add(const Output& output, double value, double weight) {
        if (isnan(value)) missing += weight, weight = 0;
        add_unchecked(output, weight > 0 ? value : 0, weight);
    }

    INLINE void add_unchecked(const Output&, double value, double weight) {
        minimum = (weight > 0) & (value < minimum) ? value : minimum;
        maximum = (weight > 0) & (value > maximum) ? value : maximum;
        EACH(k, 5) powers[k] += weight, weight *= value - origin;
    }

    INLINE void merge(const Powers& other) {
        EACH(k, 5) powers[k] += other.powers[k];
        missing += other.missing;
        minimum = fmin(minimum, other.minimum), maximum = fmax(maximum, other.maximum);
    }
};

template <class Sums>
INLINE double& get_field(Sums& sums, int field) {
    return reinterpret_cast<double*>(&sums)[field];
}

// Continue from the sums that the output has for a cell.
template <class Sums>
INLINE void load_sums(const Output& output, int64 cell, Sums& sums) {
    sums.start(output, cell);
    EACH(k, Sums::FIELD_COUNT)
        get_field(sums, k) = output.sums[k * output.get_cell(output.group_count, 0) + cell];
}

template <class Sums>
INLINE void store_sums(const Output& output, int64 cell, Sums& sums) {
    EACH(k, Sums::FIELD_COUNT)
        output.sums[k * output.get_cell(output.group_count, 0) + cell] = get_field(sums, k);
}

// Leave the merged sums of a warp's lanes in lane 0.
template <class Sums>
INLINE void merge_lanes(Sums& sums) {
    NO_UNROLL
    for (int distance = 16; distance; distance /= 2) {
        Sums other = sums;
        EACH(k, Sums::FIELD_COUNT)
            get_field(other, k) = __shfl_xor_sync(ALL_LANES, get_field(sums, k), distance);
        sums.merge(other);
    }
}
