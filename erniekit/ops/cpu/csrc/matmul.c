// Float32 matmuls that read their right operand in place, as float32 or bfloat16.
//
// A BLAS first copies that operand, which in decoding takes as long as multiplying it. Here, a few
// rows multiply it as it streams from memory. More rows go through it one panel at a time, and
// prefetch a later panel while they compute. A weight that only generates is prepacked into panels.

#include "kernels.h"

enum {
    // A tile of the result fills 12 of the 16 vector registers.
    TILE_ROWS = 6,
    PANEL_WIDTH = 2 * LANES,
    // A panel and a task's part of `left` stay in the processor's caches.
    PANEL_DEPTH = 576,
    TASK_ROWS = 288,
    TASK_COLUMNS = 768,
    PREPACKED_TASK_VALUES = 1 << 16,
    // Few rows wait for memory, which is faster where they read fewer places at once.
    FEW_ROWS = 64,
    SHORT_PANEL_DEPTH = 96,
    STREAMING_ROWS = 4,
    // How far the prefetches are ahead.
    PANELS_AHEAD = 2,
    ROWS_AHEAD = 16,
    BYTES_AHEAD = 2048,
    STEPS_PER_PREFETCH = 4,
    // A smaller product is done before a second thread has started.
    MIN_PARALLEL_PRODUCTS = 1 << 15,
};

INLINE char *address(Matrix matrix, Size row, Size column) {
    return (char *)matrix.values + (row * matrix.down + column * matrix.across) * matrix.item_size;
}

INLINE float *floats_at(Matrix matrix, Size row, Size column) {
    return (float *)matrix.values + row * matrix.down + column * matrix.across;
}

INLINE Matrix part_of(Matrix matrix, Size row, Size height, Size column, Size width) {
    void *values = address(matrix, row, column);
    return (Matrix){values, matrix.item_size, height, width, matrix.down, matrix.across};
}

INLINE Vector load_as_floats(const char *from, int item_size) {
    if (item_size == FLOAT32) return load((const float *)from);
    return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((void *)from)), 16);
}

INLINE float read_as_float(const char *from, int item_size) {
    float value = 0;  // A bfloat16 is the upper half of a float32.
    memcpy((char *)&value + FLOAT32 - item_size, from, item_size);
    return value;
}

INLINE void transpose_8x8(Vector rows[LANES]) {
    Vector pairs[LANES], fours[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        fours[2 * i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}

// Copy a part of `right` into a panel: contiguous float32, padded with zeros to PANEL_WIDTH.
INLINE void copy_to_panel(int item_size, Matrix source, float *panel) {
    Size k = 0;
    if (source.width == PANEL_WIDTH && source.across == 1) {
        for (; k < source.height; k++) {
            UNROLL
            for (int half = 0; half < PANEL_WIDTH; half += LANES) {
                const char *from = address(source, k, 0) + half * item_size;
                store(panel + k * PANEL_WIDTH + half, load_as_floats(from, item_size));
            }
        }
    } else if (source.width == PANEL_WIDTH) {
        for (; k + LANES <= source.height; k += LANES)
            for (int half = 0; half < PANEL_WIDTH; half += LANES) {
                Vector block[LANES];
                UNROLL
                for (int i = 0; i < LANES; i++)
                    block[i] = load_as_floats(address(source, k, half + i), item_size);
                transpose_8x8(block);
                UNROLL
                for (int i = 0; i < LANES; i++)
                    store(panel + (k + i) * PANEL_WIDTH + half, block[i]);
            }
    }
    memset(panel + k * PANEL_WIDTH, 0, (source.height - k) * PANEL_WIDTH * sizeof(float));
    for (; k < source.height; k++)
        for (Size i = 0; i < source.width; i++)
            panel[k * PANEL_WIDTH + i] = read_as_float(address(source, k, i), item_size);
}

// List the cache lines of a part of `right`, and return how many there are.
INLINE Size list_lines(Matrix part, const char **lines) {
    Size count = 0;
    if (part.across == 1) {
        for (; count < part.height; count++) lines[count] = address(part, count, part.width - 1);
        return count;
    }
    for (Size column = 0; column < part.width; column++)
        for (Size offset = 0; offset < part.height * part.item_size; offset += CACHE_LINE)
            lines[count++] = address(part, 0, column) + offset;
    return count;
}

// One step along the depth of a tile. With the two pointers, three rows apart, no row's address
// needs a register of its own.
INLINE void accumulate(int rows, Vector sums[TILE_ROWS][2], const float *upper, const float *lower,
                       Size down, Vector first, Vector second) {
    UNROLL
    for (int row = 0; row < rows; row++) {
        Vector factor = splat((row < 3 ? upper : lower)[row % 3 * down]);
        sums[row][0] = multiply_add(factor, first, sums[row][0]);
        sums[row][1] = multiply_add(factor, second, sums[row][1]);
    }
}

// The cache lines that a later panel will read.
typedef struct {
    const char **lines;
    // How many are left, and how many of them each tile fetches.
    Size count, share;
} Prefetch;

// Multiply `rows` rows by a panel, and meanwhile prefetch some lines.
INLINE void multiply_tile(int rows, Matrix left, const float *panel, Matrix result, float scale,
                          int adds, Prefetch *prefetch) {
    Vector sums[TILE_ROWS][2] = {0};
    UNROLL
    for (int row = 0; row < rows; row++) __builtin_prefetch(floats_at(result, row, 0));
    const float *upper = left.values, *lower = upper + 3 * left.down;
    Size line_count = MIN(prefetch->share, prefetch->count);
#define STEP                                                                           \
    accumulate(rows, sums, upper, lower, left.down, load(panel), load(panel + LANES)), \
        panel += PANEL_WIDTH, upper += left.across, lower += left.across;
    for (Size line = 0; line < line_count; line++) {
        __builtin_prefetch(prefetch->lines[line], 0, 2);
        UNROLL
        for (int i = 0; i < STEPS_PER_PREFETCH; i++) STEP
    }
    UNROLL_BY_4
    for (Size k = line_count * STEPS_PER_PREFETCH; k < left.width; k++) STEP
#undef STEP
    prefetch->lines += line_count, prefetch->count -= line_count;
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            float *to = (float *)result.values + row * result.down + half * LANES;
            Size count = result.width - half * LANES;
            Vector before = adds ? load_some(to, count) : splat(0);
            store_some(to, count, multiply_add(sums[row][half], splat(scale), before));
        }
    }
}

// Multiply whole tiles, and leave a rest of 7 or 8 rows for two even ones.
INLINE void multiply_whole_tiles(Matrix *left, const float *panel, Matrix *result, float scale,
                                 int adds, Prefetch *prefetch) {
    Size rest = left->height % TILE_ROWS;
    if (rest == 1 || rest == 2) rest += TILE_ROWS;
    for (; left->height > rest; left->height -= TILE_ROWS) {
        multiply_tile(TILE_ROWS, *left, panel, *result, scale, adds, prefetch);
        left->values = floats_at(*left, TILE_ROWS, 0);
        result->values = floats_at(*result, TILE_ROWS, 0);
    }
}

static __attribute__((noinline)) void multiply_panel(Matrix left, const float *panel, Matrix result,
                                                     float scale, int adds, const char **lines,
                                                     Size line_count) {
    Size share = divide_up(line_count, divide_up(left.height, TILE_ROWS));
    Prefetch prefetch = {lines, line_count, MIN(share, left.width / STEPS_PER_PREFETCH)};
    // The compiler makes faster code of the usual cases, where it knows these values.
#define WHOLE_TILES(adds) multiply_whole_tiles(&left, panel, &result, scale, adds, &prefetch)
    if (result.width == PANEL_WIDTH) {
        if (left.across != 1) WHOLE_TILES(adds);
        else if (adds) WHOLE_TILES(1);
        else WHOLE_TILES(0);
    }
#undef WHOLE_TILES
    while (left.height) {
        Size rows = divide_up(left.height, divide_up(left.height, TILE_ROWS));
        switch (rows) {
#define TILE(n) \
    case n: multiply_tile(n, left, panel, result, scale, adds, &prefetch); break;
            TILE(1)
            TILE(2)
            TILE(3)
            TILE(4)
            TILE(5)
            TILE(6)
#undef TILE
        }
        left.values = floats_at(left, rows, 0), result.values = floats_at(result, rows, 0);
        left.height -= rows;
    }
}

// The panels of `right` are numbered row by row.
INLINE Matrix numbered_panel(Matrix right, Size depth, Size number, Size *row, Size *column) {
    Size panels = divide_up(right.width, PANEL_WIDTH);
    *row = number / panels * depth, *column = number % panels * PANEL_WIDTH;
    Size height = MIN(depth, right.height - *row), width = MIN(PANEL_WIDTH, right.width - *column);
    return part_of(right, *row, height, *column, width);
}

static void multiply_by_panels(Matrix left, Matrix right, Matrix result, float scale, int adds) {
    float panel[PANEL_DEPTH * PANEL_WIDTH] __attribute__((aligned(CACHE_LINE)));
    const char *lines[PANEL_DEPTH];
    Size limit = left.height <= FEW_ROWS && right.across == 1 ? SHORT_PANEL_DEPTH : PANEL_DEPTH;
    Size depth = round_up(divide_up(right.height, divide_up(right.height, limit)), LANES);
    Size count = divide_up(right.height, depth) * divide_up(right.width, PANEL_WIDTH);
    for (Size number = 0; number < count; number++) {
        Size k, column, line_count = 0;
        if (number + PANELS_AHEAD < count) {
            Matrix later = numbered_panel(right, depth, number + PANELS_AHEAD, &k, &column);
            line_count = list_lines(later, lines);
        }
        Matrix source = numbered_panel(right, depth, number, &k, &column);
        if (source.item_size == FLOAT32) copy_to_panel(FLOAT32, source, panel);
        else copy_to_panel(BFLOAT16, source, panel);
        multiply_panel(part_of(left, 0, left.height, k, source.height), panel,
                       part_of(result, 0, left.height, column, source.width), scale, adds || k,
                       lines, line_count);
    }
}

// Add eight rows of `right` at a time to each row of the result.
INLINE void stream_rows(int item_size, Matrix left, Matrix right, Matrix result, float scale) {
    Size down = right.down * item_size;
    for (Size k = 0; k < right.height; k += LANES)
        for (Size row = 0; row < left.height; row++) {
            Vector factors[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                factors[i] = splat(scale * *floats_at(left, row, k + i));
            float *to = floats_at(result, row, 0);
            for (Size column = 0; column < right.width; column += PANEL_WIDTH) {
                const char *from = address(right, k, 0) + column * item_size;
                Vector first = load(to + column), second = load(to + column + LANES);
                UNROLL
                for (int i = 0; i < LANES; i++, from += down) {
                    __builtin_prefetch(from + ROWS_AHEAD * down, 0, 2);
                    const char *next = from + LANES * item_size;
                    first = multiply_add(factors[i], load_as_floats(from, item_size), first);
                    second = multiply_add(factors[i], load_as_floats(next, item_size), second);
                }
                store(to + column, first), store(to + column + LANES, second);
            }
        }
}

// Add the dot products with four columns of a transposed `right` at a time.
INLINE void stream_columns(int item_size, Matrix left, Matrix right, Matrix result, float scale) {
    Size across = right.across * item_size;
    for (Size column = 0; column < right.width; column += 4)
        for (Size row = 0; row < left.height; row++) {
            Vector sums[4] = {0};
            const char *from = address(right, 0, column), *later = from + ROWS_AHEAD * across;
            const float *factors = floats_at(left, row, 0);
            for (Size k = 0; k < right.height; k += LANES, from += LANES * item_size) {
                UNROLL
                for (int line = 0; line < item_size / 2; line++, later += CACHE_LINE)
                    __builtin_prefetch(later, 0, 2);
                UNROLL
                for (int i = 0; i < 4; i++) {
                    Vector values = load_as_floats(from + i * across, item_size);
                    sums[i] = multiply_add(load(factors + k), values, sums[i]);
                }
            }
            Vector fours = sum_halves(sums);
            __m128 dots = _mm256_castps256_ps128(fours) + _mm256_extractf128_ps(fours, 1);
            float *to = floats_at(result, row, column);
            _mm_storeu_ps(to, _mm_loadu_ps(to) + dots * scale);
        }
}

void multiply(Matrix left, Matrix right, Matrix result, float scale, int adds) {
    int is_whole = right.height % LANES == 0 && right.width % PANEL_WIDTH == 0;
    if (left.height > STREAMING_ROWS || left.across != 1 || !is_whole) {
        multiply_by_panels(left, right, result, scale, adds);
        return;
    }
    for (Size row = 0; row < result.height && !adds; row++)
        memset(floats_at(result, row, 0), 0, result.width * sizeof(float));
    int is_float = right.item_size == FLOAT32;
    if (right.across == 1 && is_float) stream_rows(FLOAT32, left, right, result, scale);
    else if (right.across == 1) stream_rows(BFLOAT16, left, right, result, scale);
    else if (is_float) stream_columns(FLOAT32, left, right, result, scale);
    else stream_columns(BFLOAT16, left, right, result, scale);
}

// `multiply` on all threads. Each value of the result is summed by one of them.
void matmul(const Matrix *left, const Matrix *right, const Matrix *result, float scale, Size adds) {
    Size height = result->height, width = result->width, depth = left->width, next = 0;
    Size threads = height * width * depth < MIN_PARALLEL_PRODUCTS ? 1 : omp_get_max_threads();
    Size panels = divide_up(width, PANEL_WIDTH);
    Size column_parts = MIN(panels, round_up(divide_up(width, TASK_COLUMNS), threads));
    Size row_parts = divide_up(height, TASK_ROWS);
    if (column_parts < threads) row_parts = MIN(height, round_up(row_parts, threads));
#pragma omp parallel if (threads > 1)
    FOR_EACH_TASK (task, next, row_parts * column_parts) {
        Size i = task / column_parts, j = task % column_parts;
        Size top = height * i / row_parts, rows = height * (i + 1) / row_parts - top;
        Size start = panels * j / column_parts * PANEL_WIDTH;
        Size columns = MIN(width, panels * (j + 1) / column_parts * PANEL_WIDTH) - start;
        multiply(part_of(*left, top, rows, 0, depth), part_of(*right, 0, depth, start, columns),
                 part_of(*result, top, rows, start, columns), scale, adds);
    }
}

// Like `multiply_tile`, for a whole panel of a prepacked weight. It prefetches `stride` bytes a
// step.
INLINE void multiply_prepacked_tile(int rows, int item_size, const float *left, Size depth,
                                    const char *panel, float *result, Size down, Size width,
                                    const char *later, Size stride) {
    Vector sums[TILE_ROWS][2] = {0};
    const float *upper = left, *lower = left + 3 * depth;
    UNROLL_BY_4
    for (Size k = 0; k < depth; k++) {
        __builtin_prefetch(later, 0, 2);
        Vector first = load((const float *)panel), second;
        if (item_size == FLOAT32) {
            second = load((const float *)panel + LANES);
        } else {  // Each lane has a value of both halves.
            second = _mm256_and_ps(first, (Vector)_mm256_set1_epi32(0xFFFF0000));
            first = (Vector)_mm256_slli_epi32((__m256i)first, 16);
        }
        accumulate(rows, sums, upper++, lower++, depth, first, second);
        panel += PANEL_WIDTH * item_size, later += stride;
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int half = 0; half < 2; half++)
            store_some(result + row * down + half * LANES, width - half * LANES, sums[row][half]);
    }
}

// result = left @ weight, for a weight that `compiled.prepack` has laid out as whole panels.
void matmul_prepacked(const float *left, const char *panels, float *result, Size item_size,
                      Size height, Size depth, Size width) {
    Size count = divide_up(width, PANEL_WIDTH), panel_bytes = depth * PANEL_WIDTH * item_size;
    Size row_parts = divide_up(height, MAX(FEW_ROWS, PREPACKED_TASK_VALUES / depth)), next = 0;
    Size column_parts = MIN(count, round_up(divide_up(width, TASK_COLUMNS), omp_get_max_threads()));
#pragma omp parallel
    FOR_EACH_TASK (task, next, row_parts * column_parts) {
        Size i = task / column_parts, j = task % column_parts;
        Size top = height * i / row_parts, bottom = height * (i + 1) / row_parts;
        Size tiles = divide_up(bottom - top, TILE_ROWS),
             stride = divide_up(PANEL_WIDTH * item_size, tiles);
        for (Size number = count * j / column_parts; number < count * (j + 1) / column_parts;
             number++) {
            const char *panel = panels + number * panel_bytes;
            // The tiles share the prefetching of the next panel. A single one stays just ahead of
            // itself.
            const char *later = panel + (tiles > 1 ? panel_bytes : BYTES_AHEAD);
            for (Size row = top, tile = 0; tile < tiles; tile++, later += stride * depth) {
                Size rows = divide_up(bottom - row, tiles - tile), column = number * PANEL_WIDTH;
#define TILE(n, size)                                                                        \
    if (rows == n && item_size == size)                                                      \
        multiply_prepacked_tile(n, size, left + row * depth, depth, panel,                   \
                                result + row * width + column, width, width - column, later, \
                                stride);
#define TILES(size) \
    TILE(1, size)   \
    TILE(2, size)   \
    TILE(3, size)   \
    TILE(4, size)   \
    TILE(5, size)   \
    TILE(6, size)
                TILES(FLOAT32)
                TILES(BFLOAT16)
#undef TILES
#undef TILE
                row += rows;
            }
        }
    }
}
