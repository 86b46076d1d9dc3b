// Grouped-query attention over a forest, with its backward pass, and over the KV cache.
//
// A task is one KV head of a block of queries. It gathers the keys that they see, and its scores
// stay in the processor's cache. The query heads of a group are more rows of one matrix.

#include "kernels.h"

enum {
    // Keys are padded to a multiple of this, for which `multiply` is fastest.
    KEY_MULTIPLE = 2 * LANES,
    // How far the prefetches are ahead of a gather.
    ROWS_AHEAD = 8,
};

typedef struct {
    Size heads, kv_heads, dim;
    // The most queries of a block, and the most keys that one sees, with their padding.
    Size max_queries, max_keys;
    // The floats that each thread has of `scratch`. See `buffers_of_this_thread`.
    Size scratch_size;
    float *scratch;
} Shape;

typedef struct {
    // [queries x heads of a group, dim]
    float *queries, *results;
    // [keys, dim]
    float *keys, *values, *key_grads;
    // [queries x heads of a group, keys]
    float *scores, *score_grads;
    // The positions of the block's queries, and of its keys.
    Size *query_list, *key_list;
} Buffers;

static Buffers buffers_of_this_thread(const Shape *shape) {
    Size rows = shape->max_queries * shape->heads / shape->kv_heads, keys = shape->max_keys;
    Size by_query = round_up(rows * shape->dim, KEY_MULTIPLE), by_key = keys * shape->dim;
    float *queries = shape->scratch + omp_get_thread_num() * shape->scratch_size;
    float *gathered = queries + 2 * by_query, *scores = gathered + 3 * by_key;
    Size *lists = (Size *)(scores + 2 * rows * keys);
    return (Buffers){
        queries, queries + by_query,   gathered, gathered + by_key,         gathered + 2 * by_key,
        scores,  scores + rows * keys, lists,    lists + shape->max_queries};
}

INLINE Matrix matrix(float *values, Size height, Size width, Size down) {
    return (Matrix){values, FLOAT32, height, width, down, 1};
}

INLINE Matrix transposed(Matrix m) {
    return (Matrix){m.values, FLOAT32, m.width, m.height, m.across, m.down};
}

INLINE void copy(float *to, const float *from, Size count) {
    Size i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load(from + i));
    for (; i < count; i++) to[i] = from[i];
}

// Gather `width` values from each listed row of a table.
static void gather(float *to, const float *table, Size down, const Size *list, Size count,
                   Size width) {
    for (Size i = 0; i < count; i++) {
        const float *later = table + list[MIN(i + ROWS_AHEAD, count - 1)] * down;
        for (Size j = 0; j < width; j += CACHE_LINE / sizeof(float)) __builtin_prefetch(later + j);
        copy(to + i * width, table + list[i] * down, width);
    }
}

static void scatter(const float *from, float *table, Size down, const Size *list, Size count,
                    Size width) {
    for (Size i = 0; i < count; i++) copy(table + list[i] * down, from + i * width, width);
}

static Matrix gather_padded(float *to, const float *table, Size down, const Size *list, Size count,
                            Size dim) {
    Size padded = round_up(count, KEY_MULTIPLE);
    gather(to, table, down, list, count, dim);
    memset(to + count * dim, 0, (padded - count) * dim * sizeof(float));
    return matrix(to, padded, dim, dim);
}

static void mask(float *scores, Size start, Size end) {
    for (Size i = start; i < end; i++) scores[i] = -INFINITY;
}

static void softmax(float *scores, Size width) {
    Vector largest = splat(-INFINITY), total = splat(0);
    for (Size i = 0; i < width; i += LANES) largest = maximum(largest, load(scores + i));
    largest = splat(max_lanes(largest));
    for (Size i = 0; i < width; i += LANES) {
        Vector weights = exponential(load(scores + i) - largest);
        store(scores + i, weights), total += weights;
    }
    Vector inverse = splat(1 / sum_lanes(total));
    for (Size i = 0; i < width; i += LANES) store(scores + i, load(scores + i) * inverse);
}

// Turn the gradient of softmax's result into that of its input.
static void softmax_backward(const float *weights, float *grads, Size width) {
    Vector mean = splat(0);
    for (Size i = 0; i < width; i += LANES)
        mean = multiply_add(load(weights + i), load(grads + i), mean);
    mean = splat(sum_lanes(mean));
    for (Size i = 0; i < width; i += LANES)
        store(grads + i, load(weights + i) * (load(grads + i) - mean));
}

typedef struct {
    Size length;
    // For each position, the first later one that does not see it. NULL if all see all.
    const Size *visible_until;
    // Under a sliding window, each position's number of ancestors. Else `window` is 0.
    const Size *depths;
    Size window;
} Forest;

// A block of a forest, with its operands gathered and its attention weights computed.
typedef struct {
    Size query_count, key_count;
    Matrix queries, keys, values, weights;
} Block;

INLINE int is_visible(const Forest *forest, Size query, Size key) {
    if (key > query || query >= forest->visible_until[key]) return 0;
    return !forest->window || forest->depths[query] - forest->depths[key] < forest->window;
}

// List the keys that any query from `start` to `end` sees, and return how many there are.
static Size list_keys(const Forest *forest, Size start, Size end, Size *list) {
    Size count = 0, min_depth = INT64_MAX;
    if (!forest->visible_until) {
        for (; count < forest->length; count++) list[count] = count;
        return count;
    }
    for (Size query = start; query < end && forest->window; query++)
        min_depth = MIN(min_depth, forest->depths[query]);
    for (Size key = 0; key < end; key++) {
        Size until = forest->visible_until[key];
        if (until <= start) key = until - 1;  // Its whole subtree ends before the block.
        else if (!forest->window || min_depth - forest->depths[key] < forest->window)
            list[count++] = key;
    }
    return count;
}

static Block weigh_block(const Shape *shape, const Forest *forest, Buffers buffers, Size start,
                         Size head, const float *query, const float *key, const float *value) {
    Size dim = shape->dim, group = shape->heads / shape->kv_heads, kv_down = shape->kv_heads * dim;
    Size end = MIN(forest->length, start + shape->max_queries), *list = buffers.key_list;
    Size count = list_keys(forest, start, end, list), rows = (end - start) * group;
    for (Size i = start; i < end; i++) buffers.query_list[i - start] = i;
    gather(buffers.queries, query + head * group * dim, shape->heads * dim, buffers.query_list,
           end - start, group * dim);
    Matrix keys = gather_padded(buffers.keys, key + head * dim, kv_down, list, count, dim);
    Matrix values = gather_padded(buffers.values, value + head * dim, kv_down, list, count, dim);
    Matrix queries = matrix(buffers.queries, rows, dim, dim);
    Matrix weights = matrix(buffers.scores, rows, keys.height, keys.height);
    multiply(queries, transposed(keys), weights, 1 / sqrtf(dim), 0);

    Size seen_by_all = forest->visible_until ? 0 : count;
    while (!forest->window && seen_by_all < count && list[seen_by_all] <= start &&
           forest->visible_until[list[seen_by_all]] >= end)
        seen_by_all++;
    for (Size position = start; position < end; position++) {
        float *scores = buffers.scores + (position - start) * group * weights.width;
        for (Size i = seen_by_all; i < weights.width; i++)
            if (i >= count || !is_visible(forest, position, list[i]))
                for (Size row = 0; row < group; row++) scores[row * weights.width + i] = -INFINITY;
        for (Size row = 0; row < group; row++) softmax(scores + row * weights.width, weights.width);
    }
    return (Block){end - start, count, queries, keys, values, weights};
}

// `query` and `result` are [positions, heads, dim], `key` and `value` [positions, KV heads, dim].
void attend(const Shape *shape, const Forest *forest, const float *query, const float *key,
            const float *value, float *result) {
    Size blocks = divide_up(forest->length, shape->max_queries), next = 0;
    Size width = shape->heads / shape->kv_heads * shape->dim, down = shape->heads * shape->dim;
#pragma omp parallel
    FOR_EACH_TASK (task, next, blocks * shape->kv_heads) {
        Buffers buffers = buffers_of_this_thread(shape);
        Size head = task / blocks, start = task % blocks * shape->max_queries;
        Block block = weigh_block(shape, forest, buffers, start, head, query, key, value);
        Matrix results = matrix(buffers.results, block.queries.height, shape->dim, shape->dim);
        multiply(block.weights, block.values, results, 1, 0);
        scatter(buffers.results, result + head * width, down, buffers.query_list, block.query_count,
                width);
    }
}

// Add left.T @ right to the rows of a gradient that are the block's keys.
static void add_to_keys(float *grad, Size down, Buffers buffers, Size count, Matrix left,
                        Matrix right, float scale) {
    Size dim = right.width;
    left.width = count;
    multiply(transposed(left), right, matrix(buffers.key_grads, count, dim, dim), scale, 0);
    for (Size i = 0; i < count; i++) {
        float *restrict row = grad + buffers.key_list[i] * down;
        for (Size j = 0; j < dim; j++) row[j] += buffers.key_grads[i * dim + j];
    }
}

// The blocks take turns among `parts` sums, so that no result depends on which thread is faster.
// `key_grads` and `value_grads` are [parts, positions, KV heads, dim], and begin as zeros.
void attend_backward(const Shape *shape, const Forest *forest, const float *query, const float *key,
                     const float *value, const float *result_grad, float *query_grad,
                     float *key_grads, float *value_grads, Size parts) {
    Size dim = shape->dim, width = shape->heads / shape->kv_heads * dim, next = 0;
    Size down = shape->heads * dim, kv_down = shape->kv_heads * dim, step = shape->max_queries;
    float scale = 1 / sqrtf(dim);
#pragma omp parallel
    FOR_EACH_TASK (task, next, parts * shape->kv_heads) {
        Buffers buffers = buffers_of_this_thread(shape);
        Size head = task / parts, part = task % parts;
        Size offset = part * forest->length * kv_down + head * dim;
        for (Size start = part * step; start < forest->length; start += parts * step) {
            Block block = weigh_block(shape, forest, buffers, start, head, query, key, value);
            Matrix grads = block.queries, score_grads = block.weights;
            grads.values = buffers.results, score_grads.values = buffers.score_grads;
            gather(grads.values, result_grad + head * width, down, buffers.query_list,
                   block.query_count, width);
            add_to_keys(value_grads + offset, kv_down, buffers, block.key_count, block.weights,
                        grads, 1);
            multiply(grads, transposed(block.values), score_grads, 1, 0);
            for (Size at = 0; at < score_grads.height * score_grads.width; at += score_grads.width)
                softmax_backward(buffers.scores + at, buffers.score_grads + at, score_grads.width);
            add_to_keys(key_grads + offset, kv_down, buffers, block.key_count, score_grads,
                        block.queries, scale);
            multiply(score_grads, block.keys, grads, scale, 0);
            scatter(grads.values, query_grad + head * width, down, buffers.query_list,
                    block.query_count, width);
        }
    }
}

// Some queries of an `AttentionGroup`, with its fields.
typedef struct {
    Size query_count, common_count, private_width;
    const Size *queries, *common, *private, *seen, *first_seen;
} CachedBlock;

// `keys` and `values` are one KV head's part of the cache.
static void attend_to_cached_block(const Shape *shape, const CachedBlock *block, Buffers buffers,
                                   const float *keys, const float *values) {
    Size dim = shape->dim, group = shape->heads / shape->kv_heads,
         rows = block->query_count * group;
    Size max_seen = 0;
    for (Size i = 0; i < block->query_count; i++) max_seen = MAX(max_seen, block->seen[i]);
    // A row of scores has the common keys and then the query's own, each with their padding.
    Size common = MIN(block->common_count, max_seen), own_start = round_up(common, KEY_MULTIPLE);
    Size down = own_start + round_up(max_seen - common, KEY_MULTIPLE);
    Matrix common_scores = matrix(buffers.scores, rows, own_start, down);
    float scale = 1 / sqrtf(dim);
    if (common) {
        Matrix gathered = gather_padded(buffers.keys, keys, dim, block->common, common, dim);
        multiply(matrix(buffers.queries, rows, dim, dim), transposed(gathered), common_scores,
                 scale, 0);
    }
    for (Size i = 0; i < block->query_count; i++) {
        Size own = MAX(0, block->seen[i] - common), end = own_start + round_up(own, KEY_MULTIPLE);
        const Size *slots = block->private + i * block->private_width;
        float *scores = buffers.scores + i * group * down;
        Matrix own_scores = matrix(scores + own_start, group, end - own_start, down);
        Matrix results = matrix(buffers.results + i * group * dim, group, dim, dim);
        if (own) {
            Matrix queries = matrix(buffers.queries + i * group * dim, group, dim, dim);
            Matrix gathered = gather_padded(buffers.keys, keys, dim, slots, own, dim);
            multiply(queries, transposed(gathered), own_scores, scale, 0);
        }
        for (float *row = scores; row < scores + group * down; row += down) {
            mask(row, 0, block->first_seen ? block->first_seen[i] : 0);
            mask(row, MIN(common, block->seen[i]), own_start);
            mask(row, own_start + own, end);
            softmax(row, end);
        }
        if (own)
            multiply(own_scores, gather_padded(buffers.keys, values, dim, slots, own, dim), results,
                     1, 0);
        else memset(results.values, 0, group * dim * sizeof(float));
    }
    if (common) {
        Matrix gathered = gather_padded(buffers.keys, values, dim, block->common, common, dim);
        multiply(common_scores, gathered, matrix(buffers.results, rows, dim, dim), 1, 1);
    }
}

// Write the new keys and values to their `written` rows of the cache, and attend.
// The cache's tables are [KV heads x `capacity`, dim].
void attend_to_cache(const Shape *shape, const CachedBlock *blocks, Size block_count,
                     const Size *written, Size written_count, Size capacity, float *keys,
                     float *values, const float *query, const float *key, const float *value,
                     float *result) {
    Size dim = shape->dim, width = shape->heads / shape->kv_heads * dim, next = 0;
    scatter(key, keys, dim, written, written_count, dim);
    scatter(value, values, dim, written, written_count, dim);
#pragma omp parallel
    FOR_EACH_TASK (task, next, block_count * shape->kv_heads) {
        Buffers buffers = buffers_of_this_thread(shape);
        const CachedBlock *block = blocks + task / shape->kv_heads;
        Size head = task % shape->kv_heads, down = shape->heads * dim,
             offset = head * capacity * dim;
        gather(buffers.queries, query + head * width, down, block->queries, block->query_count,
               width);
        attend_to_cached_block(shape, block, buffers, keys + offset, values + offset);
        scatter(buffers.results, result + head * width, down, block->queries, block->query_count,
                width);
    }
}
