// Instances: pack_points<float> pack_points<double>
// Headers: screening.cuh

INLINE float round_factor(float value) {
    return __uint_as_float((__float_as_uint(value) + 0x1000u) & ~0x1fffu);
}

INLINE double round_factor(double value) { return value; }

// Fill `packed` from the row-major values[point_count][column_count], with a warp for each tile.
// The padding scores infinity. A point whose products could overflow scores minus infinity, so that
// it is never ruled out.
template <class T>
KERNEL pack_points(const T* __restrict__ values, int column_count, const PackedPoints<T> packed) {
    const int tile = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (tile >= packed.tile_count) return;
    const int64 point = 8 * int64(tile) + lane / 4;
    const bool is_padding = point >= packed.point_count;
    const auto load_centered = [&](int column) -> T {
        if (is_padding || column >= column_count) return 0;
        return values[point * column_count + column]
            - reinterpret_cast<const T*>(packed.origin)[column];
    };

    T squared_norm = 0;
    for (int column = lane % 4; column < column_count; column += 4) {
        const T value = load_centered(column);
        squared_norm += value * value;
    }
    squared_norm = sum_four_lanes(squared_norm);
    const bool is_in_range = squared_norm < MAX_SQUARED_NORM<T>;
    if (lane % 4 == 0) {
        const T constant = (1 - get_sum_error<T>(packed.vector_count)) * squared_norm / 2;
        packed.terms[2 * point] = is_padding ? get_infinity()
            : is_in_range                    ? constant
                                             : -get_infinity();
        packed.terms[2 * point + 1] =
            is_in_range ? PRODUCT_ERROR<T> * bound_norm(squared_norm, packed.vector_count) : 0;
    }
    for (int step = 0; 4 * step < packed.vector_count; ++step) {
        Vector<T> factors;
        EACH(k, Vector<T>::size) {
            factors.at[k] = is_in_range
                ? round_factor(-load_centered((4 * step + lane % 4) * Vector<T>::size + k))
                : 0;
        }
        packed.factors[(int64(step) * packed.tile_count + tile) * 32 + lane] = factors;
    }
}
