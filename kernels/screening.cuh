// Lower bounds on the distances from rows to points, by tensor-core products. They rule out most
// points, and the caller decides between the others by differences.
//
// With a = row - origin and b = point - origin, a pair's score is
//     (1 - SUM_ERROR) |b|^2 / 2 - PRODUCT_ERROR |a| |b| - a.b,
// and its squared distance, as summed from differences in T or better, is at least
// 2 score + (1 - SUM_ERROR) |a|^2. The two error terms cover every rounding on either side.

// TF32 truncates a row's values to 11 bits, and `pack_points` rounds those of a point.
template <class T>
constexpr T PRODUCT_ERROR = sizeof(T) == 4 ? 1.51 / 1024 : 0;

// Norms and distances round once for each column, and the tensor cores truncate once.
template <class T>
INLINE T get_sum_error(int vector_count) {
    return (vector_count * Vector<T>::size + 8) * T(sizeof(T) == 4 ? 0x1p-21 : 0x1p-50);
}

// Return a bound on what the terms of a sum lose by underflow.
template <class T>
INLINE T get_underflow_error(int vector_count) {
    return vector_count * T(sizeof(T) == 4 ? 0x1p-120 : 0x1p-1016);
}

// No score overflows while both squared norms are below this.
template <class T>
constexpr T MAX_SQUARED_NORM = sizeof(T) == 4 ? 0x1p120 : 0x1p1016;

// Points in tiles of 8, in the order in which a warp reads them. A step is 4 vectors of columns.
template <class T>
struct PackedPoints {
    Vector<T>* factors;       // [step][tile][lane]: -b, padded with zeros.
    T* terms;                 // [point][2]: (1 - SUM_ERROR) |b|^2 / 2, and PRODUCT_ERROR |b|.
    const Vector<T>* origin;  // `vector_count` vectors.
    int point_count, tile_count, vector_count;
};

// Four of a warp's 32 rows, in shared or global memory. Four adjacent lanes have the same rows.
template <class T>
struct RowGroup {
    const Vector<T>* rows[4];

    // Take rows `first + r * step` of `corner`. Those after `last` repeat it.
    INLINE RowGroup(const Vector<T>* corner, int pitch, int first, int step, int last) {
        EACH(r, 4) rows[r] = corner + min(first + r * step, last) * pitch;
    }
};

template <class T>
INLINE void add_squared_differences(const Vector<T> a, const Vector<T> b, T& sum) {
    EACH(k, Vector<T>::size) sum = fma(a.at[k] - b.at[k], a.at[k] - b.at[k], sum);
}

// Return the sum over four adjacent lanes, with the same bits in each.
template <class T>
INLINE T sum_four_lanes(T value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// Return values[index], without moving the array out of the registers.
template <class T>
INLINE T select_value(const T (&values)[4], int index) {
    return index & 2 ? (index & 1 ? values[3] : values[2]) : (index & 1 ? values[1] : values[0]);
}

// Return an upper bound on a norm whose square was summed in T.
template <class T>
INLINE T bound_norm(T squared_norm, int vector_count) {
    return sqrt(squared_norm + get_underflow_error<T>(vector_count))
        * (1 + get_sum_error<T>(vector_count));
}

// Return the score above which a point is farther from a row than `squared_distance`.
template <class T>
INLINE T get_max_score(T squared_distance, T squared_norm, int vector_count) {
    if (!(squared_norm < MAX_SQUARED_NORM<T>)) return get_infinity();
    const T row_term = (1 - get_sum_error<T>(vector_count)) * squared_norm;
    return (squared_distance - row_term) / 2 + get_underflow_error<T>(vector_count);
}

// Set `norms` to bounds on |a| for the group's rows, and return |a|^2 for its row number lane % 4.
// Without SUBTRACTS_ORIGIN, the rows are centered already.
template <bool SUBTRACTS_ORIGIN, class T>
INLINE T measure_rows(const PackedPoints<T>& points, const RowGroup<T>& group, T (&norms)[4]) {
    T sums[4] = {};
    for (int v = threadIdx.x % 4; v < points.vector_count; v += 4) {
        const Vector<T> origin = SUBTRACTS_ORIGIN ? points.origin[v] : Vector<T>{};
        EACH(r, 4) add_squared_differences(group.rows[r][v], origin, sums[r]);
    }
    EACH(r, 4) sums[r] = sum_four_lanes(sums[r]);
    const T squared_norm = select_value(sums, threadIdx.x % 4);
    const T norm = bound_norm(squared_norm, points.vector_count);
    EACH(r, 4) norms[r] = __shfl_sync(ALL_LANES, norm, r, 4);
    return squared_norm;
}

// Set scores[j][r / 2][r % 2 * 2 + e] to the score of the lane's row r and of point
// 8 (first_tile + j) + 2 (lane % 4) + e.
template <bool SUBTRACTS_ORIGIN, class T, int TILES>
INLINE void compute_scores(
    const PackedPoints<T>& points, int first_tile, const RowGroup<T>& group, const T (&norms)[4],
    T (&scores)[TILES][2][4]
) {
    const int lane = threadIdx.x % 32;
    EACH(j, TILES) {
        T terms[4];
        read_vectors<4>(points.terms + 16 * int64(first_tile) + 16 * j + 4 * (lane % 4), terms);
        EACH(r, 4)
            EACH(e, 2) {
                scores[j][r / 2][r % 2 * 2 + e] =
                    sizeof(T) == 4 ? terms[2 * e] - norms[r] * terms[2 * e + 1] : terms[2 * e];
            }
    }
    const Vector<T>* factors = points.factors + 32 * int64(first_tile) + lane;
    NO_UNROLL
    for (int first = 0; first < points.vector_count;
         first += 4, factors += 32 * int64(points.tile_count)) {
        // The padding's factors are 0.
        const int v = min(first + lane % 4, points.vector_count - 1);
        Vector<T> a[4];
        EACH(r, 4) a[r] = group.rows[r][v];
        if constexpr (SUBTRACTS_ORIGIN) {
            const Vector<T> origin = points.origin[v];
            EACH(r, 4)
                EACH(k, Vector<T>::size) a[r].at[k] -= origin.at[k];
        }
        EACH(j, TILES) {
            const Vector<T> b = factors[32 * j];
            EACH(h, Vector<T>::size / 2)
                EACH(m, 2) {
                    const T left[4] = {
                        a[2 * m].at[2 * h], a[2 * m + 1].at[2 * h], a[2 * m].at[2 * h + 1],
                        a[2 * m + 1].at[2 * h + 1]
                    };
                    const T right[2] = {b.at[2 * h], b.at[2 * h + 1]};
                    multiply_fragments(scores[j][m], left, right);
                }
        }
    }
}
