// Float32 matmuls that read their right operand in place, as float32 or bfloat16.
//
// A BLAS first copies that operand, which in decoding takes as long as multiplying it. Here, a few
// rows multiply it as it streams from memory. More rows go through it one panel at a time, and
// prefetch a later panel while they compute. A weight that only generates is prepacked into panels.

#include "kernels.h"

enum {
    // A tile of the result fills three quarters of the vector registers.
    TILE_ROWS = LANES * 3 / 4,
    // With a pointer for every three rows of a tile, no row's address needs a register of its own.
    ROWS_PER_POINTER = 3,
    POINTERS = TILE_ROWS / ROWS_PER_POINTER,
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
    STREAMING_DEPTH = 8,
    // How far the prefetches are ahead.
    PANELS_AHEAD = 2,
    ROWS_AHEAD = 16,
    BYTES_AHEAD = 2048,
    STEPS_PER_PREFETCH = 4,
    // A smaller product is done before a second thread has started.
    MIN_PARALLEL_PRODUCTS = 1 << 15,
};

// Code for each number of rows that a tile may have.
#define UP_TO_6(CASE) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if LANES == 8
#define EACH_TILE_HEIGHT UP_TO_6
#else
#define EACH_TILE_HEIGHT(CASE) UP_TO_6(CASE) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif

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
    return item_size == FLOAT32 ? load((const float *)from) : load_bfloat16(from);
}

INLINE float read_as_float(const char *from, int item_size) {
    float value = 0;
    memcpy((char *)&value + FLOAT32 - item_size, from, item_size);
    return value;
}

// Copy a part of `right` into a panel: contiguous float32, padded with zeros to PANEL_WIDTH.
INLINE void copy_to_panel(int item_size, Matrix source, float *panel) {
    if (source.width < PANEL_WIDTH) memset(panel, 0, source.height * PANEL_WIDTH * sizeof(float));
    Size k = 0;
    if (source.width % LANES == 0 && source.across == 1) {
        for (; k < source.height; k++) {
            const char *from = address(source, k, 0);
            store(panel + k * PANEL_WIDTH, load_as_floats(from, item_size));
            if (source.width == PANEL_WIDTH)
                store(panel + k * PANEL_WIDTH + LANES,
                      load_as_floats(from + LANES * item_size, item_size));
        }
    } else if (source.width % LANES == 0) {
        for (; k + LANES <= source.height; k += LANES)
            for (int half = 0; half < source.width; half += LANES) {
                Vector block[LANES];
                UNROLL
                for (int i = 0; i < LANES; i++)
                    block[i] = load_as_floats(address(source, k, half + i), item_size);
                transpose(block);
                UNROLL
                for (int i = 0; i < LANES; i++)
                    store(panel + (k + i) * PANEL_WIDTH + half, block[i]);
            }
    }
    for (; k < source.height; k++)
        for (Size i = 0; i < source.width; i++)
            panel[k * PANEL_WIDTH + i] = read_as_float(address(source, k, i), item_size);
}

// List the cache lines of a part of `right`, and return how many there are.
INLINE Size list_lines(Matrix part, const char **lines) {
    Size count = 0;
    if (part.across == 1) {
        // A row's first line, if it is not whole, was the last of the panel before.
        for (Size row = 0; row < part.height; row++)
            for (Size end = part.width * part.item_size; end > 0; end -= CACHE_LINE)
                lines[count++] = address(part, row, 0) + end - 1;
        return count;
    }
    for (Size column = 0; column < part.width; column++)
        for (Size offset = 0; offset < part.height * part.item_size; offset += CACHE_LINE)
            lines[count++] = address(part, 0, column) + offset;
    return count;
}

// A tile of the result, of two vectors in each row or one, and how far its rows of `left` are read.
typedef struct {
    Vector sums[TILE_ROWS][2];
    const float *pointers[POINTERS];
} Tile;

INLINE Tile new_tile(const float *left, Size down) {
    Tile tile = {0};
    UNROLL
    for (int i = 0; i < POINTERS; i++) tile.pointers[i] = left + i * ROWS_PER_POINTER * down;
    return tile;
}

// One step along the depth of a tile.
INLINE void accumulate(int rows, int vectors, Tile *tile, Size down, Size across, Vector first,
                       Vector second) {
    UNROLL
    for (int row = 0; row < rows; row++) {
        Vector factor =
            splat(tile->pointers[row / ROWS_PER_POINTER][row % ROWS_PER_POINTER * down]);
        tile->sums[row][0] = multiply_add(factor, first, tile->sums[row][0]);
        if (vectors == 2) tile->sums[row][1] = multiply_add(factor, second, tile->sums[row][1]);
    }
    UNROLL
    for (int i = 0; i < POINTERS; i++) tile->pointers[i] += across;
}

// The cache lines that a later panel will read.
typedef struct {
    const char **lines;
    // How many are left, and how many of them each tile fetches.
    Size count, share;
} Prefetch;

// Multiply `rows` rows by a panel, and meanwhile prefetch some lines.
INLINE void multiply_tile(int rows, int vectors, Matrix left, const float *panel, Matrix result,
                          float scale, int adds, Prefetch *prefetch) {
    Tile tile = new_tile(left.values, left.down);
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int i = 0; i < vectors * LANES; i += CACHE_LINE / sizeof(float))
            __builtin_prefetch(floats_at(result, row, 0) + i);
    }
    Size line_count = MIN(prefetch->share, prefetch->count);
#define STEP                                                                                    \
    accumulate(rows, vectors, &tile, left.down, left.across, load(panel), load(panel + LANES)), \
        panel += PANEL_WIDTH;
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
        for (int half = 0; half < vectors; half++) {
            float *to = (float *)result.values + row * result.down + half * LANES;
            Size count = result.width - half * LANES;
            Vector before = adds ? load_some(to, count) : splat(0);
            store_some(to, count, multiply_add(tile.sums[row][half], splat(scale), before));
        }
    }
}

// Multiply whole tiles. A small rest is left with one more tile's rows, for two even ones.
INLINE void multiply_whole_tiles(int vectors, Matrix *left, const float *panel, Matrix *result,
                                 float scale, int adds, Prefetch *prefetch) {
    Size rest = left->height % TILE_ROWS;
    if (rest && rest <= TILE_ROWS / 3) rest += TILE_ROWS;
    for (; left->height > rest; left->height -= TILE_ROWS) {
        multiply_tile(TILE_ROWS, vectors, *left, panel, *result, scale, adds, prefetch);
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
#define WHOLE_TILES(vectors, adds) \
    multiply_whole_tiles(vectors, &left, panel, &result, scale, adds, &prefetch)
    if (result.width == PANEL_WIDTH) {
        if (left.across != 1) WHOLE_TILES(2, adds);
        else if (adds) WHOLE_TILES(2, 1);
        else WHOLE_TILES(2, 0);
    } else if (result.width <= LANES) {  // As for LoRA's rank.
        WHOLE_TILES(1, adds);
    }
#undef WHOLE_TILES
    while (left.height) {
        Size rows = divide_up(left.height, divide_up(left.height, TILE_ROWS));
#define TILE(n) \
    if (rows == n) multiply_tile(n, 2, left, panel, result, scale, adds, &prefetch);
        EACH_TILE_HEIGHT(TILE)
#undef TILE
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
    const char *lines[sizeof(panel) / CACHE_LINE];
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

// Add a few rows of `right` at a time to each row of the result.
INLINE void stream_rows(int item_size, Matrix left, Matrix right, Matrix result, float scale) {
    Size down = right.down * item_size;
    for (Size k = 0; k < right.height; k += STREAMING_DEPTH)
        for (Size row = 0; row < left.height; row++) {
            Vector factors[STREAMING_DEPTH];
            UNROLL
            for (int i = 0; i < STREAMING_DEPTH; i++)
                factors[i] = splat(scale * *floats_at(left, row, k + i));
            float *to = floats_at(result, row, 0);
            for (Size column = 0; column < right.width; column += PANEL_WIDTH) {
                const char *from = address(right, k, 0) + column * item_size;
                Vector first = load(to + column), second = load(to + column + LANES);
                UNROLL
                for (int i = 0; i < STREAMING_DEPTH; i++, from += down) {
                    prefetch_bytes(from + ROWS_AHEAD * down, PANEL_WIDTH * item_size);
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
                prefetch_bytes(later, 4 * LANES * item_size), later += 4 * LANES * item_size;
                UNROLL
                for (int i = 0; i < 4; i++) {
                    Vector values = load_as_floats(from + i * across, item_size);
                    sums[i] = multiply_add(load(factors + k), values, sums[i]);
                }
            }
            float *to = floats_at(result, row, column);
            _mm_storeu_ps(to, _mm_loadu_ps(to) + sum_each(sums) * scale);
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
    Tile tile = new_tile(left, depth);
    UNROLL_BY_4
    for (Size k = 0; k < depth; k++) {
        prefetch_bytes(later, PANEL_WIDTH * item_size);
        Vector first = load((const float *)panel), second;
        if (item_size == FLOAT32) {
            second = load((const float *)panel + LANES);
        } else {  // Each lane has a value of both halves.
            second = (Vector)((Integers)first & ~0xFFFF);
            first = (Vector)((Integers)first << 16);
        }
        accumulate(rows, 2, &tile, depth, 1, first, second);
        panel += PANEL_WIDTH * item_size, later += stride;
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int half = 0; half < 2; half++)
            store_some(result + row * down + half * LANES, width - half * LANES,
                       tile.sums[row][half]);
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
#define TILES(n)     \
    TILE(n, FLOAT32) \
    TILE(n, BFLOAT16)
                EACH_TILE_HEIGHT(TILES)
#undef TILES
#undef TILE
                row += rows;
            }
        }
    }
}
