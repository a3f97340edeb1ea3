// Instances: assign_rows<float,2,true> assign_rows<float,8,true> assign_rows<float,8,false>
// Instances: assign_rows<double,2,true> assign_rows<double,4,true> assign_rows<double,4,false>
// Instances: center_distances<float,true> center_distances<float,false>
// Instances: center_distances<double,true> center_distances<double,false>
// Headers: screening.cuh

// A block takes one row for each thread at a time. If STAGED, it copies them to shared memory.
// Otherwise, they are too wide for that, and must be one unshifted row-major array of T.
// centers[center_count][4 * quad_count] are shifted like the table, and padded with zeros.

// A block does not compute while it loads, so a multiprocessor needs several small ones.
constexpr int BLOCK_ROWS = 128;

template <class T, bool STAGED>
struct RowTile {
    const Table& table;
    int vector_count;
    int pitch;  // In vectors. An odd number spreads the rows over the banks.
    const Vector<T>* warp_rows;
    int last_row;  // Of the warp's 32.

    INLINE RowTile(const Table& table)
        : table(table), vector_count(4 * table.quad_count / Vector<T>::size) {
        pitch = STAGED ? vector_count | 1 : table.dense_stride / 16;
    }

    INLINE void load(int64 first_row) {
        const int warp_row = threadIdx.x / 32 * 32;
        if constexpr (STAGED) {
            T* values = get_shared_memory<T>();
            const int value_pitch = pitch * Vector<T>::size;
            __syncthreads();
            copy_tile(table, 0, table.quad_count, first_row, BLOCK_ROWS, values, value_pitch);
            commit_copies();
            wait_for_copies<0>();
            __syncthreads();
            if (table.shift) {
                for (int column = threadIdx.x % 32; column < table.column_count; column += 32) {
                    const T shift = get_tile_shift<T>(table, column);
                    for (int r = 0; r < 32; ++r)
                        values[(warp_row + r) * value_pitch + column] -= shift;
                }
                __syncwarp();
            }
            warp_rows = get_shared_memory<Vector<T>>() + warp_row * pitch, last_row = 31;
        } else {
            const int64 row = min(first_row + warp_row, table.row_count - 1);
            warp_rows = as_global<Vector<T>>(table.dense_address) + row * pitch;
            last_row = min(table.row_count - 1 - row, int64(31));
        }
    }

    INLINE RowGroup<T> get_group(int first, int step) const {
        return {warp_rows, pitch, first, step, last_row};
    }
};

// Set sums[r][j] to the squared distance from row r of the group to center `first_center + j`.
// Centers past the end repeat the last one.
template <class T>
INLINE void compute_distances(
    const RowGroup<T>& group, const Vector<T>* centers, int first_center, int center_count,
    int vector_count, T (&sums)[4][4]
) {
    const RowGroup<T> center_group(
        centers + int64(first_center) * vector_count, vector_count, 0, 1,
        center_count - 1 - first_center
    );
    EACH(r, 4)
        EACH(j, 4) sums[r][j] = 0;
    _Pragma("unroll 2") for (int v = 0; v < vector_count; ++v) {
        Vector<T> rows[4];
        EACH(r, 4) rows[r] = group.rows[r][v];
        EACH(j, 4) {
            const Vector<T> center = center_group.rows[j][v];
            EACH(r, 4) add_squared_differences(rows[r], center, sums[r][j]);
        }
    }
}

// A center and its distance or score. Of equal ones, the first is the nearest.
template <class T>
struct Nearest {
    T value;
    int label;

    INLINE void update(const Nearest other) {
        const bool is_nearer =
            (other.value < value) | ((other.value == value) & (other.label < label));
        value = is_nearer ? other.value : value, label = is_nearer ? other.label : label;
    }

    INLINE Nearest shuffle(int source_lane) const {
        return {
            __shfl_sync(ALL_LANES, value, source_lane), __shfl_sync(ALL_LANES, label, source_lane)
        };
    }

    // Merge with the lanes that differ only in the bits from `first_bit` to below `end_bit`.
    INLINE void merge_lanes(int first_bit, int end_bit) {
        UNROLL
        for (int bit = first_bit; bit < end_bit; bit *= 2) update(shuffle(threadIdx.x % 32 ^ bit));
    }
};

// Return the nearest center to the lane's row, from the differences to all centers.
template <class T, bool STAGED>
INLINE Nearest<T> search_all_centers(
    const RowTile<T, STAGED>& tile, const Vector<T>* centers, int center_count
) {
    const int lane = threadIdx.x % 32;
    const RowGroup<T> group = tile.get_group(lane / 4, 8);
    Nearest<T> nearest[4];
    EACH(r, 4) nearest[r] = {T(get_infinity()), 0};
    for (int first = 4 * (lane % 4); first < center_count; first += 16) {
        T sums[4][4];
        compute_distances(group, centers, first, center_count, tile.vector_count, sums);
        EACH(r, 4)
            EACH(j, 4)
                if (sums[r][j] < nearest[r].value) nearest[r] = {sums[r][j], first + j};
    }
    EACH(r, 4) nearest[r].merge_lanes(1, 4);
    return select_value(nearest, lane % 4).shuffle(lane % 8 * 4 + lane / 8);
}

// Return the nearest center to the lane's row, by screening.
//
// A lane scores a quarter of the centers for four rows, and keeps the two lowest scores. The center
// with a row's lowest score is measured by differences. If that distance does not rule out all the
// other scores of some quarter, the warp measures that whole quarter too.
template <int TILES, class T, bool STAGED>
INLINE Nearest<T> screen_centers(
    const RowTile<T, STAGED>& tile, const Vector<T>* centers, const PackedPoints<T>& packed
) {
    const int lane = threadIdx.x % 32, quarter = lane % 4, vector_count = tile.vector_count;
    const RowGroup<T> group = tile.get_group(lane - quarter, 1);
    T norms[4];
    const T squared_norm = measure_rows<true>(packed, group, norms);

    T lowest[4], runner_up[4];
    int labels[4] = {};
    EACH(r, 4) lowest[r] = runner_up[r] = get_infinity();
    for (int first_tile = 0; 8 * first_tile < packed.point_count; first_tile += TILES) {
        T scores[TILES][2][4];
        compute_scores<true>(packed, first_tile, group, norms, scores);
        EACH(r, 4) {
            int offset = -1;
            EACH(j, TILES)
                EACH(e, 2) {
                    const T score = scores[j][r / 2][r % 2 * 2 + e];
                    runner_up[r] = fmin(runner_up[r], fmax(lowest[r], score));
                    if (score < lowest[r]) offset = 8 * j + e;
                    lowest[r] = fmin(lowest[r], score);
                }
            if (offset >= 0) labels[r] = 8 * first_tile + 2 * quarter + offset;
        }
    }
    EACH(r, 4) {
        Nearest<T> best{lowest[r], labels[r]};
        best.merge_lanes(1, 4);
        if (best.label != labels[r]) runner_up[r] = lowest[r];
        labels[r] = best.label;
    }
    T sums[4] = {};
    for (int v = quarter; v < vector_count; v += 4) {
        EACH(r, 4)
            add_squared_differences(
                group.rows[r][v], centers[int64(labels[r]) * vector_count + v], sums[r]
            );
    }
    EACH(r, 4) sums[r] = sum_four_lanes(sums[r]);
    Nearest<T> nearest{select_value(sums, quarter), select_value(labels, quarter)};

    // Bit q is set if quarter q may hold a center that is as near to the lane's row.
    const T max_score = get_max_score(nearest.value, squared_norm, vector_count);
    unsigned open_quarters = 0;
    int open_count = 0;
    EACH(r, 4) {
        const unsigned votes =
            __ballot_sync(ALL_LANES, !(runner_up[r] > __shfl_sync(ALL_LANES, max_score, r, 4)));
        if (r == quarter) open_quarters = votes >> (lane - quarter) & 15;
        open_count += __popc(votes);
    }
    // A quarter of the centers for one row takes about a sixteenth as long as all for all rows.
    if (open_count > 16) return search_all_centers(tile, centers, packed.point_count);
    while (const unsigned open_rows = __ballot_sync(ALL_LANES, open_quarters)) {
        const int row = 31 - __clz(open_rows);
        const int open_quarter = 31 - __clz(__shfl_sync(ALL_LANES, open_quarters, row));
        const Vector<T>* values = tile.get_group(row, 0).rows[0];
        Nearest<T> candidate{T(get_infinity()), 0};
        for (int first = 0; first < packed.point_count; first += 32) {
            const int label =
                min(first + lane / 8 * 8 + 2 * open_quarter + lane / 4 % 2, packed.point_count - 1);
            T sum = 0;
            for (int v = quarter; v < vector_count; v += 4) {
                add_squared_differences(values[v], centers[int64(label) * vector_count + v], sum);
            }
            candidate.update({sum_four_lanes(sum), label});
        }
        candidate.merge_lanes(4, 32);
        if (lane == row) nearest.update(candidate), open_quarters ^= 1 << open_quarter;
    }
    return nearest;
}

// Add the tile's rows to sums[center][padded_column_count + 2]: w (row - center), and then w. Each
// warp owns some centers and finds their rows by ballot, so there are no atomics. A lane has two
// columns.
template <class T>
INLINE void add_to_clusters(
    const T* rows, int pitch, const int* labels, const double* weights,
    const T* __restrict__ centers, int center_count, int padded_column_count, double* sums
) {
    struct alignas(2 * sizeof(T)) Pair {
        T at[2];
    };
    const int lane = threadIdx.x % 32;
    int lane_labels[BLOCK_ROWS / 32];
    EACH(row_group, BLOCK_ROWS / 32) lane_labels[row_group] = labels[32 * row_group + lane];
    for (int label = threadIdx.x / 32; label < center_count; label += BLOCK_ROWS / 32) {
        for (int column = 2 * lane; column - 2 * lane < padded_column_count; column += 64) {
            const int read_column = min(column, padded_column_count - 2);
            const Pair center =
                *reinterpret_cast<const Pair*>(centers + label * padded_column_count + read_column);
            double residual[2] = {}, weight = 0;
            EACH(row_group, BLOCK_ROWS / 32) {
                for (unsigned members = __ballot_sync(ALL_LANES, lane_labels[row_group] == label);
                     members;) {
                    const int bit = 31 - __clz(members), row = 32 * row_group + bit;
                    const Pair values =
                        *reinterpret_cast<const Pair*>(rows + row * pitch + read_column);
                    members ^= 1u << bit;
                    weight += weights[row];
                    EACH(k, 2) residual[k] += weights[row] * (values.at[k] - center.at[k]);
                }
            }
            double* target = sums + label * (padded_column_count + 2);
            if (column < padded_column_count)
                EACH(k, 2) target[column + k] += residual[k];
            if (column == 0) target[padded_column_count] += weight;
        }
    }
}

// Find each row's nearest center, and write to `labels` and `distances` unless they are null.
//
// partials[block][sum_count + 1] gets the sums of `add_to_clusters`, if `sum_count` is not 0, and
// then the sum of w distance^2. Shared memory holds the tile, the sums, and a weight and a label
// for each thread.
template <class T, int TILES, bool STAGED>
__global__ void __launch_bounds__(BLOCK_ROWS, TILES == 2 ? 4 : 3) assign_rows(
    const Table table, const T* __restrict__ centers, const PackedPoints<T> packed, int sum_count,
    int* __restrict__ labels, double* __restrict__ distances, double* __restrict__ partials
) {
    RowTile<T, STAGED> tile(table);
    double* sums = get_shared_memory<double>() + (STAGED ? 2 * BLOCK_ROWS * tile.pitch : 0);
    double* tile_weights = sums + sum_count;
    int* tile_labels = reinterpret_cast<int*>(tile_weights + BLOCK_ROWS);
    const Vector<T>* center_vectors = reinterpret_cast<const Vector<T>*>(centers);
    for (int i = threadIdx.x; i < sum_count; i += BLOCK_ROWS) sums[i] = 0;

    double inertia = 0;
    for (int64 first = int64(blockIdx.x) * BLOCK_ROWS; first < table.row_count;
         first += gridDim.x * BLOCK_ROWS) {
        tile.load(first);
        const Nearest<T> nearest = screen_centers<TILES>(tile, center_vectors, packed);
        const int64 row = first + threadIdx.x;
        double weight[1];
        load_weights(table, row, weight);
        if (row < table.row_count) {
            inertia += weight[0] * nearest.value;
            if (labels) labels[row] = nearest.label;
            if (distances) distances[row] = nearest.value;
        }
        if (STAGED && sum_count) {
            tile_weights[threadIdx.x] = weight[0];
            tile_labels[threadIdx.x] = row < table.row_count ? nearest.label : -1;
            __syncthreads();
            add_to_clusters(
                get_shared_memory<T>(), tile.pitch * Vector<T>::size, tile_labels, tile_weights,
                centers, packed.point_count, 4 * table.quad_count, sums
            );
        }
    }

    partials += int64(blockIdx.x) * (sum_count + 1);
    __syncthreads();
    tile_weights[threadIdx.x] = inertia;
    __syncthreads();
    for (int i = threadIdx.x; i < sum_count; i += BLOCK_ROWS) partials[i] = sums[i];
    if (threadIdx.x == 0) {
        for (int i = 1; i < BLOCK_ROWS; ++i) inertia += tile_weights[i];
        partials[sum_count] = inertia;
    }
}

// Write the distance from each row to each center, or else its square, to
// out[row * row_stride + center * center_stride]. Clear `is_finite` if one is not finite.
template <class T, bool STAGED>
__global__ void __launch_bounds__(BLOCK_ROWS, 4) center_distances(
    const Table table, const T* __restrict__ centers, int center_count, bool takes_root,
    T* __restrict__ out, int64 row_stride, int64 center_stride, bool* is_finite
) {
    RowTile<T, STAGED> tile(table);
    const int lane = threadIdx.x % 32;
    const bool is_aligned = center_stride == 1 && (uint64(out) | row_stride * sizeof(T)) % 16 == 0;
    for (int64 first = int64(blockIdx.x) * BLOCK_ROWS; first < table.row_count;
         first += gridDim.x * BLOCK_ROWS) {
        tile.load(first);
        for (int center = 4 * (lane % 4); center < center_count; center += 16) {
            T sums[4][4];
            compute_distances(
                tile.get_group(lane / 4, 8), reinterpret_cast<const Vector<T>*>(centers), center,
                center_count, tile.vector_count, sums
            );
            EACH(r, 4) {
                const int64 row = first + threadIdx.x - lane + lane / 4 + 8 * r;
                if (row >= table.row_count) break;
                EACH(j, 4) {
                    if (!isfinite(sums[r][j])) *is_finite = false;
                    if (takes_root) sums[r][j] = sqrt(sums[r][j]);
                }
                T* target = out + row * row_stride + center * center_stride;
                if (is_aligned && center + 4 <= center_count) write_vectors(sums[r], target);
                else
                    EACH(j, 4)
                        if (center + j < center_count) target[j * center_stride] = sums[r][j];
            }
        }
    }
}
