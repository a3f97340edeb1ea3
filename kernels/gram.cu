// Instances: multiply_columns<true> multiply_columns<false> gather_gram

// The weighted Gram matrix of a table of any width, on the float64 tensor cores.
//
// Eight columns are a group, and one fragment product adds 8 rows to two 8 x 8 blocks of the
// matrix. A warp's task has 8 such accumulators, in 64 registers: either a rectangle of 4 x 4
// groups, or the triangle of up to 5 groups. A thread block loads two ranges of columns, and its 16
// warps divide their tasks, and then the rows, among themselves. `gram_plan.py` makes that
// assignment.

constexpr int WARPS = 16, PRODUCTS = 8, CACHED_COLUMNS = 136;

// Groups are numbered within the block's two ranges of columns.
struct Task {
    int index;  // Warps that share a task have the same index. An idle warp has -1.
    int is_triangle;
    int left, right;  // The first group on each side. A triangle's fifth group is `right`.
    int group_count;  // Of a triangle, or of a rectangle's right side.
    int has_corner;   // Whether a triangle writes its fifth group's product with itself.
    int split;        // Which of the `split_count` interleaved sets of steps the warp takes.
    int loads_first;  // Some warps load the next tile while the others multiply this one.
};

struct Plan {
    int first_quad[2], quad_count[2];
    int step_count;  // A step is 8 rows of a tile.
    int split_count;
    int first_block, block_count;  // The thread blocks that interleave the tiles of this plan.
    Task tasks[WARPS];

    INLINE int get_table_quad(int quad) const {
        return quad < quad_count[0] ? first_quad[0] + quad : first_quad[1] + quad - quad_count[0];
    }
};

// Product p of a triangle multiplies two of its groups, sides 0 and 1, by a third, side 2. The
// order lets a triangle of fewer groups stop early.
INLINE constexpr int get_triangle_group(int p, int side) {
    constexpr int groups[PRODUCTS][3] = {{0, 1, 0}, {1, 2, 1}, {2, 0, 2}, {3, 0, 3},
                                         {1, 2, 3}, {4, 0, 4}, {1, 2, 4}, {3, 5, 4}};
    return groups[p][side];
}

// A tile in shared memory, in 16-byte vectors that hold two rows of one column. A patch takes 9
// vectors, and the paddings make both the stores of patches and the loads of fragments hit all
// banks.
struct GramTile {
    Vector<double>* vectors;
    int half_pitch, step_pitch;

    INLINE GramTile(const Plan& plan, int buffer) {
        half_pitch = (9 * (plan.quad_count[0] + plan.quad_count[1] + 1) | 7) + 5;
        step_pitch = 2 * half_pitch + 1;
        vectors = get_shared_memory<Vector<double>>() + buffer * plan.step_count * step_pitch;
    }

    INLINE void store(const double (&patch)[4][4], int row, int quad) const {
        Vector<double>* target =
            vectors + row / 8 * step_pitch + row / 4 % 2 * half_pitch + 9 * quad;
        EACH(j, 4)
            EACH(h, 2) target[2 * j + h] = {{patch[2 * h][j], patch[2 * h + 1][j]}};
    }

    // Return this lane's part of group 0 in a step. Group g is 18 g vectors further.
    INLINE const Vector<double>* get_fragment(int step) const {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        return vectors + step * step_pitch + t / 2 * half_pitch + g / 4 * 9 + g % 4 * 2 + t % 2;
    }
};

INLINE void multiply_groups(
    double (&sums)[4], const Vector<double>& upper, const Vector<double>& lower,
    const Vector<double>& right
) {
    multiply_fragments(sums, {upper.at[0], lower.at[0], upper.at[1], lower.at[1]}, right.at);
}

INLINE void multiply_tile(
    const Plan& plan, const Task& task, int buffer, double (&sums)[PRODUCTS][4]
) {
    const GramTile tile(plan, buffer);
    const int group_count = task.group_count, pitch = plan.split_count * tile.step_pitch;
    const Vector<double>* left = tile.get_fragment(task.split) + 18 * task.left;
    const Vector<double>* end = left + plan.step_count * tile.step_pitch;
    const int to_right = 18 * (task.right - task.left);
    if (task.is_triangle) {
        NO_UNROLL
        for (; left < end; left += pitch) {
            Vector<double> groups[5] = {};
            EACH(i, 5)
                if (i < group_count) groups[i] = left[i < 4 ? 18 * i : to_right];
            EACH(p, PRODUCTS)
                if (get_triangle_group(p, 2) < group_count) {
                    const int lower = get_triangle_group(p, 1) % 5;
                    multiply_groups(
                        sums[p], groups[get_triangle_group(p, 0)], groups[lower],
                        groups[get_triangle_group(p, 2)]
                    );
                }
        }
    } else {
        NO_UNROLL
        for (; left < end; left += pitch) {
            Vector<double> lefts[4], rights[4];
            EACH(i, 4)
                lefts[i] = left[18 * i], rights[i] = left[to_right + 18 * min(i, group_count - 1)];
            EACH(p, PRODUCTS)
                if (p / 2 < group_count) {
                    multiply_groups(sums[p], lefts[p % 2 * 2], lefts[p % 2 * 2 + 1], rights[p / 2]);
                }
        }
    }
}

INLINE void load_tile(const Table& table, const Plan& plan, int64 first_row, int buffer) {
    const GramTile tile(plan, buffer);
    const int quad_count = plan.quad_count[0] + plan.quad_count[1], depth = 2 * plan.step_count;
    int row_major_quads = 0;
    EACH(i, 2)
        row_major_quads +=
            max(min(table.row_major_quads - plan.first_quad[i], plan.quad_count[i]), 0);
    // The last warps have the fewest products, so they take any second round of patches.
    NO_UNROLL
    for (int item = threadIdx.x ^ (32 * WARPS - 32); item < quad_count * depth;
         item += 32 * WARPS) {
        const PatchIndex index(item, quad_count, row_major_quads, depth);
        const int quad = plan.get_table_quad(index.quad);
        const int64 row = first_row + index.row, next_row = row + 4 * depth * plan.block_count;
        if (index.quad == 0) prefetch_weight(table, next_row);
        double patch[4][4];
        if (4 * quad == table.column_count) {
            // Only the ones. The loader's general path would delay the whole block's barrier.
            EACH(r, 4)
                EACH(j, 4) patch[r][j] = j == 0 && row + r < table.row_count;
        } else {
            const QuadLoader<double> loader(table, quad);
            loader.prefetch_patch(next_row);
            loader.load(row, patch);
        }
        apply_root_weights(table, row, patch);
        tile.store(patch, index.row, index.quad);
    }
}

// Block b follows plans[plan_indices[b]], and adds its first `product_count` accumulators to
// partials[b][warp][4 * product_count][lane] every `steps_per_sum` steps, which bounds the number
// of consecutive roundings. IS_NARROW requires at most CACHED_COLUMNS columns, with the padding.
template <bool IS_NARROW>
__global__ void __launch_bounds__(32 * WARPS, 1) multiply_columns(
    Table table, const Plan* __restrict__ plans, const int* __restrict__ plan_indices,
    int steps_per_sum, int product_count, double* __restrict__ partials
) {
    __shared__ Plan plan;  // The accumulators leave no registers for it.
    if (threadIdx.x < sizeof(Plan) / sizeof(int)) {
        reinterpret_cast<int*>(&plan)[threadIdx.x] =
            reinterpret_cast<const int*>(plans + plan_indices[blockIdx.x])[threadIdx.x];
    }
    if constexpr (IS_NARROW) {
        // Every load depends on these, and the tiles would evict them from the L1 cache.
        __shared__ Column columns[CACHED_COLUMNS + 1];
        __shared__ double shift[CACHED_COLUMNS];
        const int j = threadIdx.x;
        if (j <= 4 * table.quad_count) columns[j] = table.columns[j];
        if (j < table.column_count) shift[j] = table.get_shift(j);
        table.columns = columns, table.shift = shift;
    }
    __syncthreads();
    const Task& task = plan.tasks[threadIdx.x / 32];
    const auto get_first_row = [&](int tile) {
        return (int64(tile) * plan.block_count + blockIdx.x - plan.first_block) * 8
            * plan.step_count;
    };

    double sums[PRODUCTS][4] = {};
    for (int tile = -1; get_first_row(max(tile, 0)) < table.row_count; ++tile) {
        const bool is_last = get_first_row(tile + 1) >= table.row_count;
        NO_UNROLL
        for (int phase = 0; phase < 2; ++phase) {
            if (phase != task.loads_first) {
                if (!is_last) load_tile(table, plan, get_first_row(tile + 1), (tile + 1) % 2);
            } else if (tile >= 0 && task.index >= 0) {
                multiply_tile(plan, task, tile % 2, sums);
            }
        }
        const int tiles_per_sum = max(steps_per_sum * plan.split_count / plan.step_count, 1);
        if (tile >= 0 && task.index >= 0 && (is_last || (tile + 1) % tiles_per_sum == 0)) {
            double* out = partials
                + (int64(blockIdx.x) * WARPS + threadIdx.x / 32) * 128 * product_count
                + threadIdx.x % 32;
            const int stored_count = tile >= tiles_per_sum ? product_count : 0;
            EACH(p, PRODUCTS)
                EACH(i, 4)
                    if (p < stored_count) sums[p][i] += out[32 * (4 * p + i)];
            EACH(p, PRODUCTS)
                EACH(i, 4)
                    if (p < product_count) out[32 * (4 * p + i)] = sums[p][i], sums[p][i] = 0;
        }
        __syncthreads();
    }
}

// Add the partials in a fixed order, and write the symmetric matrix
// gram[matrix_order][matrix_order]. Block (x, y) takes accumulator value y of the task of warp x %
// WARPS in plan x / WARPS.
KERNEL gather_gram(
    const Plan* __restrict__ plans, const double* __restrict__ partials, int64 row_count,
    int matrix_order, double* __restrict__ gram
) {
    __shared__ double by_warp[THREADS];
    const Plan& plan = plans[blockIdx.x / WARPS];
    const Task task = plan.tasks[blockIdx.x % WARPS];
    if (task.index < 0 || task.split > 0) return;
    const int lane = threadIdx.x % 32, tile_rows = 8 * plan.step_count;
    const int block_count = min((row_count + tile_rows - 1) / tile_rows, int64(plan.block_count));
    double total = 0;
    for (int warp = 0; warp < WARPS; ++warp) {
        if (plan.tasks[warp].index != task.index) continue;
        for (int64 block = threadIdx.x / 32; block < block_count; block += THREADS / 32) {
            const int64 grid_warp = (plan.first_block + block) * WARPS + warp;
            total += partials[(grid_warp * gridDim.y + blockIdx.y) * 32 + lane];
        }
    }
    by_warp[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    for (int warp = 1; warp < THREADS / 32; ++warp) total += by_warp[32 * warp + lane];

    const int p = blockIdx.y / 4, side = blockIdx.y % 4 / 2;
    int row_group = task.left + p % 2 * 2 + side, column_group = task.right + p / 2;
    if (task.is_triangle) {
        int first = 0, second = 0;
        EACH(q, PRODUCTS)
            if (q == p) {
                first = side ? get_triangle_group(q, 1) : get_triangle_group(q, 0);
                second = get_triangle_group(q, 2);
            }
        if (max(first, second) >= task.group_count || (min(first, second) == 4 && !task.has_corner))
            return;
        row_group = first < 4 ? task.left + first : task.right;
        column_group = second < 4 ? task.left + second : task.right;
    } else if (p / 2 >= task.group_count) {
        return;
    }
    const int64 i = 4 * plan.get_table_quad(2 * row_group) + lane / 4;
    const int64 j = 4 * plan.get_table_quad(2 * column_group) + lane % 4 * 2 + blockIdx.y % 2;
    if (i < matrix_order && j < matrix_order && (row_group != column_group || i >= j))
        gram[i * matrix_order + j] = gram[j * matrix_order + i] = total;
}
