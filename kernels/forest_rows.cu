// Instances: find_row_groups plan_forest_tasks measure_forest_nodes sum_forest_channels
// Instances: build_forest_histograms partition_forest_rows
// Headers: forest_nodes.cuh

// The passes over the rows of a level's nodes. A warp takes one task at a time, and adds its sums
// to the node's with integer atomics.

// Set each row's group to that of its leaf, or to -1 if its weight is 0.
KERNEL find_row_groups(
    const unsigned char* __restrict__ bins, int64 row_count, int64 feature_count,
    const double* __restrict__ weights, const Node* __restrict__ nodes,
    const uint64* __restrict__ left_bins, const int* __restrict__ groups, int* __restrict__ out
) {
    const int64 row = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (row >= row_count) return;
    int64 index = 0;
    while (weights[row] > 0 && nodes[index].feature != LEAF) {
        const Node& node = nodes[index];
        const int bin = bins[row * feature_count + node.feature];
        index = node.left_child + !node.goes_left(left_bins + 4 * index, bin);
    }
    out[row] = weights[row] > 0 ? groups[index] : -1;
}

// Divide the rows of each of the `child_count` new nodes into tasks of up to `task_rows`, and give
// a slot to each node with several tasks. A right child's rows follow its sibling's.
KERNEL plan_forest_tasks(const Level level, int64 task_rows, Counters* counters) {
    const int64 index = int64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= counters->child_count) return;
    Node& node = level.nodes[index];
    if (index % 2) node.first_row = (&node)[-1].first_row + (&node)[-1].row_count;
    const int count = (node.row_count + task_rows - 1) / task_rows;
    level.slots[index] = count > 1 ? atomicAdd(&counters->slot_count, 1) : int(SMALL_NODE);
    Task* task = level.tasks + atomicAdd(&counters->task_count, count);
    const int64 stop = node.first_row + node.row_count;
    for (int64 start = node.first_row; start < stop; start += task_rows)
        *task++ = {int(index), int(start), int(min(start + task_rows, stop))};
}

WARP_KERNEL measure_forest_nodes(const Settings settings, const Level level, const Rows rows) {
    const int64 target_count = settings.target_count;
    for (int64 item = blockIdx.x; item < level.task_count; item += gridDim.x) {
        const Task task = level.tasks[item];
        uint64* measures = level.measures + task.node * (1 + 2 * target_count);
        for (int t = 0; t < target_count; ++t) {
            double weight = 0, negated_minimum = -get_infinity(), maximum = -get_infinity();
            for (int64 i = task.start + threadIdx.x; i < task.stop; i += 32) {
                const double target = rows.targets[i * target_count + t];
                negated_minimum = max(negated_minimum, -target), maximum = max(maximum, target);
                weight += rows.weights[i];
            }
            weight = sum_warp(weight);
            negated_minimum = max_warp(negated_minimum), maximum = max_warp(maximum);
            if (threadIdx.x) continue;
            if (t == 0) atomicAdd(measures, uint64(weight));
            atomicMax(measures + 1 + t, encode_key(negated_minimum));
            atomicMax(measures + 1 + target_count + t, encode_key(maximum));
        }
    }
}

WARP_KERNEL sum_forest_channels(const Settings settings, const Level level, const Rows rows) {
    const int64 target_count = settings.target_count, width = settings.cell_width;
    for (int64 item = blockIdx.x; item < level.task_count; item += gridDim.x) {
        const Task task = level.tasks[item];
        const MeasuredNode measured(settings, level, task.node);
        uint64* totals = level.totals + task.node * (width + settings.channel_count);
        for (int k = 0; k < settings.channel_count; ++k) {
            double total = 0, impurity_total = 0;
            if (settings.is_one_hot) {
                for (int64 i = task.start + threadIdx.x; i < task.stop; i += 32)
                    for (int t = 0; t < target_count; ++t)
                        total += rows.targets[i * target_count + t] == k ? rows.weights[i] : 0;
            } else {
                const double origin = measured.get_origin(k), inverse = 1 / measured.get_length(k);
                for (int64 i = task.start + threadIdx.x; i < task.stop; i += 32) {
                    const double fraction =
                        multiply(rows.targets[i * target_count + k] - origin, inverse);
                    const double amount = multiply(rows.weights[i], fraction);
                    const double factor = settings.criterion == POISSON
                        ? compute_log(max(fraction, MIN_RANGE))
                        : fraction;
                    impurity_total += measured.round_term(multiply(amount, factor));
                    total += measured.round_term(amount);
                }
                impurity_total = sum_warp(impurity_total);
            }
            total = sum_warp(total);
            if (threadIdx.x) continue;
            atomicAdd(totals + 1 + k, measured.quantize(total));
            atomicAdd(totals + width + k, measured.quantize(impurity_total));
        }
    }
}

// Add to histograms[slot][position - start] for the positions [start, stop) of each node's order of
// features. Adjacent blocks take the same rows, and so find them in the L2 cache.
WARP_KERNEL build_forest_histograms(
    const Settings settings, const Level level, const Rows rows, int64 start, int64 stop,
    uint64* __restrict__ histograms
) {
    uint64* cells = get_shared_memory<uint64>();
    const int64 count = stop - start;
    const int size = BIN_COUNT * settings.cell_width;
    for (int i = threadIdx.x; i < size; i += 32) cells[i] = 0;
    for (int64 item = blockIdx.x; item < level.task_count * count; item += gridDim.x) {
        const Task task = level.tasks[item / count];
        const int slot = level.slots[task.node];
        if (slot < 0) continue;
        const Node& node = level.nodes[task.node];
        const MeasuredNode measured(settings, level, task.node);
        if (!measured.is_splittable(node)) continue;
        const int feature = draw_feature(node.key, start + item % count, settings.feature_count);
        __syncwarp();
        measured.fill_histogram(rows, task.start, task.stop, feature, cells);
        __syncwarp();
        uint64* out = histograms + (slot * count + item % count) * size;
        for (int i = threadIdx.x; i < size; i += 32)
            if (cells[i]) atomicAdd(out + i, cells[i]), cells[i] = 0;
    }
}

// Copy the rows of each split node to the same range of `out`, and count its children's rows. The
// left child fills the range from its start, and the right one from its end. `children[0]` is the
// tree's node `first_child`.
WARP_KERNEL partition_forest_rows(
    const Settings settings, const Level level, const Rows rows,
    const uint64* __restrict__ left_bins, Node* children, int64 first_child, const Rows out
) {
    const int64 target_count = settings.target_count;
    const int lane = threadIdx.x;
    for (int64 item = blockIdx.x; item < level.task_count; item += gridDim.x) {
        const Task task = level.tasks[item];
        const Node node = level.nodes[task.node];
        if (node.feature == LEAF) continue;
        const uint64* node_bins = node.is_categorical ? left_bins + 4ll * task.node : nullptr;
        const auto goes_left = [&](int64 i) {
            if (i >= task.stop) return false;
            const int64 element = rows.indices[i] * settings.feature_count + node.feature;
            return node.goes_left(node_bins, rows.bins[element]);
        };
        // Counting first takes two atomics for the task, instead of two for every 32 rows.
        int left_count = 0;
        for (int64 i = task.start + lane; i < task.stop; i += 32) left_count += goes_left(i);
        left_count = sum_warp(left_count);
        const int right_count = task.stop - task.start - left_count;
        int reserved = 0;
        if (lane < 2) {
            int64* row_count = &children[node.left_child - first_child + lane].row_count;
            reserved = atomicAdd(
                reinterpret_cast<uint64*>(row_count), uint64(lane ? right_count : left_count)
            );
        }
        int64 left = node.first_row + __shfl_sync(ALL_LANES, reserved, 0);
        int64 right =
            node.first_row + node.row_count - __shfl_sync(ALL_LANES, reserved, 1) - right_count;
        for (int64 i = task.start + lane; i - lane < task.stop; i += 32) {
            const bool is_left = goes_left(i);
            const unsigned left_lanes = __ballot_sync(ALL_LANES, is_left);
            const int rank = __popc(left_lanes & ((1u << lane) - 1));
            const int64 position = is_left ? left + rank : right + lane - rank;
            left += __popc(left_lanes), right += 32 - __popc(left_lanes);
            if (i >= task.stop) continue;
            out.indices[position] = rows.indices[i], out.weights[position] = rows.weights[i];
            for (int t = 0; t < target_count; ++t)
                out.targets[position * target_count + t] = rows.targets[i * target_count + t];
        }
    }
}
