// Instances: find_neighbors<float,8> find_neighbors<double,4>
// Headers: screening.cuh

// A warp compares 32 queries with one split of the points, 8 * TILES points at a time. Pairs whose
// scores are not ruled out by the query's k-th distance so far join a queue. For 32 pairs at a
// time, the warp sums the differences in float64, and each lane updates the heap of its own query.

constexpr int BLOCK_WARPS = 4;
constexpr int NO_POINT = 0x7fffffff;

struct Neighbor {
    double squared_distance;
    int point;

    INLINE bool is_after(const Neighbor other) const {
        return squared_distance > other.squared_distance
            || (squared_distance == other.squared_distance && point > other.point);
    }
};

// A max-heap in global memory.
struct NeighborHeap {
    double* squared_distances;
    int* points;

    INLINE Neighbor get(int index) const { return {squared_distances[index], points[index]}; }

    INLINE void set(int index, const Neighbor neighbor) const {
        squared_distances[index] = neighbor.squared_distance, points[index] = neighbor.point;
    }

    INLINE void replace_root(const Neighbor neighbor, int size) const {
        int parent = 0;
        while (parent < size / 2) {
            const int left = 2 * parent + 1, right = min(left + 1, size - 1);
            const bool takes_right = get(right).is_after(get(left));
            const Neighbor child = takes_right ? get(right) : get(left);
            if (!child.is_after(neighbor)) break;
            set(parent, child);
            parent = takes_right ? right : left;
        }
        set(parent, neighbor);
    }

    INLINE void sort(int size) const {
        while (--size > 0) {
            const Neighbor last = get(size);
            set(size, get(0));
            replace_root(last, size);
        }
    }
};

// A ring of pairs. It holds under 32 before a warp adds up to 32 more.
struct PairQueue {
    static constexpr int CAPACITY = 64;
    int queries[CAPACITY], points[CAPACITY];
    // For the pairs being measured: their distances, and by query, a bit for each of its pairs.
    double squared_distances[32];
    unsigned masks[32];
};

// Measure the `pair_count` pairs from position `first` on, with four lanes for each, and return the
// mask of those of the lane's query. The order of each sum depends only on `column_count`.
template <class T>
INLINE unsigned measure_pairs(
    PairQueue& queue, int first, int pair_count, const T* __restrict__ points,
    const double* __restrict__ queries, int column_count
) {
    const int lane = threadIdx.x % 32, quarter = lane % 4;
    __syncwarp();
    queue.masks[lane] = 0;
    const T* point_rows[4];
    const double* query_rows[4];
    EACH(r, 4) {
        const int position = first + min(lane - quarter + r, pair_count - 1);
        point_rows[r] = points + int64(queue.points[position]) * column_count;
        query_rows[r] = queries + int64(queue.queries[position]) * column_count;
    }
    double sums[4] = {};
    _Pragma("unroll 4") for (int column = quarter; column < column_count; column += 4) {
        EACH(r, 4) {
            const double difference =
                convert_value<double>(point_rows[r][column]) - query_rows[r][column];
            sums[r] = fma(difference, difference, sums[r]);
        }
    }
    EACH(r, 4) sums[r] = sum_four_lanes(sums[r]);
    queue.squared_distances[lane] = select_value(sums, quarter);
    __syncwarp();
    if (lane < pair_count) atomicOr(&queue.masks[queue.queries[first + lane]], 1u << lane);
    __syncwarp();
    return queue.masks[lane];
}

// Fill squared_distances and indices[query][split][k] with each split's nearest points, in order
// of distance and then of index. A split with fewer than k points ends in infinite distances.
//
// centered_queries[query][vector_count] are the queries minus the origin. A split has
// `split_chunks` chunks of points. It visits them `chunk_step` apart, which is coprime to that,
// since in sorted data each point could otherwise be the nearest so far.
template <class T, int TILES>
__global__ void __launch_bounds__(32 * BLOCK_WARPS, 3) find_neighbors(
    const PackedPoints<T> packed, const T* __restrict__ points, const double* __restrict__ queries,
    const T* __restrict__ centered_queries, int query_count, int column_count, int k,
    int split_count, int split_chunks, int chunk_step, double* squared_distances, int* indices
) {
    __shared__ PairQueue queues[BLOCK_WARPS];
    PairQueue& queue = queues[threadIdx.x / 32];
    const int lane = threadIdx.x % 32, quarter = lane % 4, vector_count = packed.vector_count;
    // A block's warps have the same split where possible, and then share it in the L1 cache.
    const int warp = blockIdx.x * BLOCK_WARPS + threadIdx.x / 32;
    const int query_tiles = (query_count + 31) / 32;
    const int split = warp / query_tiles, first_query = warp % query_tiles * 32;
    if (split >= split_count) return;
    const int last_query = min(query_count - first_query, 32) - 1;
    queries += int64(first_query) * column_count;

    const Vector<T>* corner =
        reinterpret_cast<const Vector<T>*>(centered_queries) + int64(first_query) * vector_count;
    const RowGroup<T> group(corner, vector_count, lane - quarter, 1, last_query);
    T norms[4], max_scores[4];
    const T squared_norm = measure_rows<false>(packed, group, norms);
    EACH(r, 4) max_scores[r] = get_infinity();

    const int64 heap_offset = (int64(first_query + lane) * split_count + split) * k;
    const NeighborHeap heap{squared_distances + heap_offset, indices + heap_offset};
    Neighbor farthest{get_infinity(), NO_POINT};
    for (int i = 0; i < k && lane <= last_query; ++i) heap.set(i, farthest);

    int queue_start = 0, queue_length = 0;
    // The last iteration only empties the queue.
    for (int visit = 0, chunk = 0; visit <= split_chunks; ++visit) {
        const int first_tile = (split * split_chunks + chunk) * TILES;
        chunk += chunk_step - (chunk + chunk_step >= split_chunks ? split_chunks : 0);
        uint64 candidates = 0;  // Bit 16 r + 2 j + e, as `compute_scores` has them.
        if (visit < split_chunks && first_tile < packed.tile_count) {
            T scores[TILES][2][4];
            compute_scores<false>(packed, first_tile, group, norms, scores);
            EACH(r, 4) {
                bool is_open = false;
                EACH(j, TILES)
                    EACH(e, 2) is_open |= !(scores[j][r / 2][r % 2 * 2 + e] > max_scores[r]);
                if (!is_open || lane - quarter + r > last_query) continue;
                unsigned bits = 0;
                EACH(j, TILES)
                    EACH(e, 2)
                        bits |= unsigned(!(scores[j][r / 2][r % 2 * 2 + e] > max_scores[r]))
                            << (2 * j + e);
                candidates |= uint64(bits) << 16 * r;
            }
        }
        while (__any_sync(ALL_LANES, candidates != 0) || (visit == split_chunks && queue_length)) {
            const int bit = (__ffsll(candidates) - 1) & 63;
            const int point = 8 * first_tile + 8 * (bit % 16 / 2) + 2 * quarter + bit % 2;
            const bool has_pair = candidates && point < packed.point_count;
            candidates &= candidates - 1;
            const unsigned votes = __ballot_sync(ALL_LANES, has_pair);
            if (has_pair) {
                const int position =
                    (queue_start + queue_length + __popc(votes & ((1u << lane) - 1)))
                    % PairQueue::CAPACITY;
                queue.queries[position] = lane - quarter + bit / 16, queue.points[position] = point;
            }
            queue_length += __popc(votes);
            if (queue_length < 32 && visit < split_chunks) continue;

            const int pair_count = min(queue_length, 32);
            unsigned mask =
                measure_pairs(queue, queue_start, pair_count, points, queries, column_count);
            for (; mask; mask &= mask - 1) {
                const Neighbor neighbor{
                    queue.squared_distances[__ffs(mask) - 1],
                    queue.points[queue_start + __ffs(mask) - 1]
                };
                if (!farthest.is_after(neighbor)) continue;
                heap.replace_root(neighbor, k);
                farthest = heap.get(0);
            }
            queue_start ^= 32, queue_length -= pair_count;
            __syncwarp();
            const T max_score =
                get_max_score(T(farthest.squared_distance), squared_norm, vector_count);
            EACH(r, 4) max_scores[r] = __shfl_sync(ALL_LANES, max_score, r, 4);
        }
    }
    if (lane <= last_query) heap.sort(k);
}
