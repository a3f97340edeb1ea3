// Instances: assign_bins plan_node_ranges partition_rows add_leaf_values
// Headers: tree_nodes.cuh

// Binning, and the kernels that maintain or follow the rows of each node.

constexpr int ROWS = 8;

// bins[column][row] is the number of edges[column] below the value, or MISSING_BIN.
KERNEL assign_bins(
    const Table table, const double* __restrict__ edges, unsigned char* __restrict__ bins
) {
    const int64 row = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (row >= table.row_count) return;
    for (int column = 0; column < table.column_count; ++column, edges += MISSING_BIN) {
        const double value = load_value(table.columns[column], row, table.row_count);
        int bin = 0;
        EACH(level, 8) bin += edges[bin + (128 >> level) - 1] < value ? 128 >> level : 0;
        bins[column * table.row_count + row] = isnan(value) ? MISSING_BIN : bin;
    }
}

// Set `ranges.offsets`, in one block. With `parents`, also give their children empty segments, at
// the two ends of the range that `partition_rows` fills.
KERNEL plan_node_ranges(const RowIndex index, const NodeRanges ranges, const Node* parents) {
    __shared__ int64 warp_totals[THREADS / 32];
    int64 offset = 0;
    for (int64 first = 0; first <= ranges.node_count; first += THREADS) {
        const int64 i = first + threadIdx.x;
        int64 size = 0;
        if (i < ranges.node_count) {
            const Segment segment = index.segments[ranges.node_indices[i]];
            size = segment.stop - segment.start + ranges.node_cost;
            if (parents) {
                const int64 half = index.row_count;
                const int64 start = segment.start
                    + (segment.start < half           ? half
                           : segment.start < 2 * half ? -half
                                                      : -2 * half);
                const int64 stop = start + segment.stop - segment.start;
                index.segments[parents[i].left] = {start, start};
                index.segments[parents[i].left + 1] = {stop, stop};
            }
        }
        const int64 cumulative = scan_warp(size);
        if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = cumulative;
        __syncthreads();
        EACH(warp, THREADS / 32) {
            if (warp == threadIdx.x / 32 && i <= ranges.node_count)
                ranges.offsets[i] = offset + cumulative - size;
            offset += warp_totals[warp];
        }
        __syncthreads();
    }
}

// Each tile of rows reserves its space in both children. The left child grows up, the right down.
KERNEL partition_rows(
    const RowIndex index, const NodeRanges ranges, const Node* __restrict__ parents,
    const unsigned char* __restrict__ bins, int64 pitch
) {
    __shared__ int left_counts[THREADS / 32];
    __shared__ int64 first_positions[2];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    ranges.visit_block_range(index, [&](int i, int64 start, int64 stop, bool) {
        const Node& parent = parents[i];
        for (; start < stop; start += THREADS * ROWS) {
            const int size = min(stop - start, int64(THREADS * ROWS));
            const int first_item = warp * 32 * ROWS + lane;
            unsigned rows[ROWS], row_bins[ROWS], left_lanes[ROWS];
            EACH(r, ROWS) rows[r] = index.get_row(start + min(first_item + 32 * r, size - 1));
            EACH(r, ROWS) row_bins[r] = bins[rows[r] * pitch + parent.column];
            int left_count = 0;
            EACH(r, ROWS) {
                const bool goes_left = parent.left_bins[row_bins[r] / 8] >> row_bins[r] % 8 & 1;
                left_lanes[r] = __ballot_sync(ALL_LANES, goes_left && first_item + 32 * r < size);
                left_count += __popc(left_lanes[r]);
            }
            if (lane == 0) left_counts[warp] = left_count;
            __syncthreads();
            int left_total = 0, left_before = 0;
            EACH(w, THREADS / 32) {
                left_total += left_counts[w];
                left_before += w < warp ? left_counts[w] : 0;
            }
            if (threadIdx.x < 2) {
                Segment& child = index.segments[parent.left + threadIdx.x];
                const int64 change = threadIdx.x ? left_total - size : left_total;
                const int64 previous = atomicAdd(
                    reinterpret_cast<uint64*>(threadIdx.x ? &child.start : &child.stop),
                    uint64(change)
                );
                first_positions[threadIdx.x] = min(previous, previous + change);
            }
            __syncthreads();
            EACH(r, ROWS) {
                const int item = first_item + 32 * r;
                const int rank = left_before + __popc(left_lanes[r] & ((1u << lane) - 1));
                const bool goes_left = left_lanes[r] >> lane & 1;
                if (item < size)
                    index.rows[first_positions[!goes_left] + (goes_left ? rank : item - rank)] =
                        rows[r];
                left_before += __popc(left_lanes[r]);
            }
        }
    });
}

KERNEL add_leaf_values(
    const RowIndex index, const NodeRanges ranges, const double* __restrict__ values,
    double* __restrict__ out
) {
    ranges.visit_block_range(index, [&](int i, int64 start, int64 stop, bool) {
        for (int64 position = start + threadIdx.x; position < stop; position += THREADS)
            out[index.get_row(position)] += values[i];
    });
}
