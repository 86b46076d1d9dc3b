// A matmul with int8 weights. Each row of the input is rounded to 16-bit integers, of which the
// processor multiplies twice as many at once as floats.

#include "kernels.h"

enum {
    TILE_ROWS = LANES / 4,
    TILE_COLUMNS = 4,
    INPUTS_PER_STEP = 2 * LANES,
    // A lane then sums 512 products of at most 32,767 x 127, which fit into 32 bits.
    MAX_DEPTH = 512 * LANES,
    TASK_COLUMNS = 96,
    TASK_ROWS = 64,
    COLUMNS_AHEAD = 12,
};

// Return the row's scale, which is NaN if a value is not finite.
static float round_row(const float *row, Size width, int16_t *integers) {
    Vector largest = splat(0), zeros = splat(0);
    for (Size k = 0; k < width; k += LANES) {
        largest = maximum(largest, maximum(load(row + k), -load(row + k)));
        zeros = multiply_add(load(row + k), splat(0), zeros);
    }
    float scale = MAX(max_lanes(largest), 1e-30f) / INT16_MAX;
    for (Size k = 0; k < width; k += LANES)
        store_int16(integers + k, rounded(load(row + k) * splat(1 / scale)));
    return scale + sum_lanes(zeros);
}

// Add the dot products of `rows` rows with four rows of `codes`, from `start` on, to `dots`.
INLINE void dot_tile(int rows, const int16_t *inputs, const int8_t *codes, Size width, Size start,
                     __m128 *dots) {
    Integers sums[TILE_ROWS][TILE_COLUMNS] = {0};
    for (Size k = start; k < MIN(width, start + MAX_DEPTH); k += INPUTS_PER_STEP) {
        prefetch_bytes(codes + COLUMNS_AHEAD * width + TILE_COLUMNS * k,
                       TILE_COLUMNS * INPUTS_PER_STEP);
        UNROLL
        for (int column = 0; column < TILE_COLUMNS; column++) {
            Bits weights = load_int8(codes + column * width + k);
            UNROLL
            for (int row = 0; row < rows; row++) {
                Bits values = *(const Bits *)(inputs + row * width + k);
                sums[row][column] = multiply_add_int16(values, weights, sums[row][column]);
            }
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        Vector floats[TILE_COLUMNS];
        UNROLL
        for (int i = 0; i < TILE_COLUMNS; i++) floats[i] = as_floats(sums[row][i]);
        dots[row] += sum_each(floats);
    }
}

// Inlined, this would leave GCC too few registers.
static __attribute__((noinline)) void dot_whole_tile(const int16_t *inputs, const int8_t *codes,
                                                     Size width, Size start, __m128 *dots) {
    dot_tile(TILE_ROWS, inputs, codes, width, start, dots);
}

// result = inputs @ (codes * scales).T, where `width` is a multiple of INPUTS_PER_STEP, and
// `outputs` of TILE_COLUMNS. `integers` and `row_scales` are scratch for the inputs.
void matmul_int8(const float *inputs, const int8_t *codes, const float *scales, float *result,
                 int16_t *integers, float *row_scales, Size height, Size width, Size outputs) {
#pragma omp parallel for if (height > TILE_ROWS)
    for (Size row = 0; row < height; row++)
        row_scales[row] = round_row(inputs + row * width, width, integers + row * width);
    Size column_parts = divide_up(outputs, TASK_COLUMNS);
#pragma omp parallel for
    for (Size task = 0; task < divide_up(height, TASK_ROWS) * column_parts; task++) {
        Size top = task / column_parts * TASK_ROWS, bottom = MIN(height, top + TASK_ROWS);
        Size start = task % column_parts * TASK_COLUMNS, end = MIN(outputs, start + TASK_COLUMNS);
        for (Size column = start; column < end; column += TILE_COLUMNS) {
            for (Size row = top, rows; row < bottom; row += rows) {
                rows = row + TILE_ROWS <= bottom ? TILE_ROWS : 1;
                const int16_t *values = integers + row * width;
                const int8_t *weights = codes + column * width;
                __m128 dots[TILE_ROWS] = {0}, factors = _mm_loadu_ps(scales + column);
                for (Size k = 0; k < width; k += MAX_DEPTH) {
                    if (rows == 1) dot_tile(1, values, weights, width, k, dots);
                    else dot_whole_tile(values, weights, width, k, dots);
                }
                for (int i = 0; i < rows; i++)
                    _mm_storeu_ps(result + (row + i) * outputs + column,
                                  dots[i] * factors * row_scales[row + i]);
            }
        }
    }
}
