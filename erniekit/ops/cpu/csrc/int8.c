// A matmul with int8 weights. Each row of the input is rounded to 16-bit integers, of which the
// processor multiplies twice as many at once as floats.

#include "kernels.h"

enum {
    TILE_ROWS = 2,
    TILE_COLUMNS = 4,
    INPUTS_PER_STEP = 2 * LANES,
    // A lane then sums 512 products of at most 32,767 x 127, which fit into 32 bits.
    MAX_DEPTH = 4096,
    TASK_COLUMNS = 96,
    TASK_ROWS = 64,
    COLUMNS_AHEAD = 12,
};

// Return the row's scale, which is NaN if a value is not finite.
static float round_row(const float *row, Size width, int16_t *rounded) {
    Vector largest = splat(0), zeros = splat(0);
    for (Size k = 0; k < width; k += LANES) {
        largest = _mm256_max_ps(largest, _mm256_andnot_ps(splat(-0.f), load(row + k)));
        zeros = multiply_add(load(row + k), splat(0), zeros);
    }
    float scale = MAX(max_lanes(largest), 1e-30f) / INT16_MAX;
    for (Size k = 0; k < width; k += LANES) {
        __m256i wide = _mm256_cvtps_epi32(load(row + k) * splat(1 / scale));
        __m128i upper = _mm256_extracti128_si256(wide, 1);
        _mm_storeu_si128((void *)(rounded + k),
                         _mm_packs_epi32(_mm256_castsi256_si128(wide), upper));
    }
    return scale + sum_lanes(zeros);
}

// Return the dot products of `rows` rows with four rows of `codes`, row by row.
INLINE Vector dot_tile(int rows, const int16_t *inputs, const int8_t *codes, Size width) {
    Vector dots = splat(0);
    for (Size start = 0; start < width; start += MAX_DEPTH) {
        __m256i sums[TILE_ROWS][TILE_COLUMNS] = {0};
        for (Size k = start; k < MIN(width, start + MAX_DEPTH); k += INPUTS_PER_STEP) {
            __builtin_prefetch(codes + COLUMNS_AHEAD * width + TILE_COLUMNS * k, 0, 2);
            UNROLL
            for (int column = 0; column < TILE_COLUMNS; column++) {
                __m256i weights =
                    _mm256_cvtepi8_epi16(_mm_loadu_si128((void *)(codes + column * width + k)));
                UNROLL
                for (int row = 0; row < rows; row++) {
                    __m256i values = _mm256_loadu_si256((void *)(inputs + row * width + k));
                    sums[row][column] =
                        _mm256_add_epi32(sums[row][column], _mm256_madd_epi16(values, weights));
                }
            }
        }
        Vector halves[TILE_ROWS];
        UNROLL
        for (int row = 0; row < TILE_ROWS; row++) {
            Vector floats[TILE_COLUMNS];
            UNROLL
            for (int i = 0; i < TILE_COLUMNS; i++) floats[i] = _mm256_cvtepi32_ps(sums[row][i]);
            halves[row] = sum_halves(floats);
        }
        dots += _mm256_blend_ps(halves[0], halves[1], 0xF0) +
                _mm256_permute2f128_ps(halves[0], halves[1], 0x21);
    }
    return dots;
}

// result = inputs @ (codes * scales).T, where `width` and `outputs` are multiples of
// INPUTS_PER_STEP. `rounded` and `row_scales` are scratch for the inputs.
void matmul_int8(const float *inputs, const int8_t *codes, const float *scales, float *result,
                 int16_t *rounded, float *row_scales, Size height, Size width, Size outputs) {
#pragma omp parallel for if (height > TILE_ROWS)
    for (Size row = 0; row < height; row++)
        row_scales[row] = round_row(inputs + row * width, width, rounded + row * width);
    Size column_parts = divide_up(outputs, TASK_COLUMNS);
#pragma omp parallel for
    for (Size task = 0; task < divide_up(height, TASK_ROWS) * column_parts; task++) {
        Size top = task / column_parts * TASK_ROWS, bottom = MIN(height, top + TASK_ROWS);
        Size start = task % column_parts * TASK_COLUMNS, end = MIN(outputs, start + TASK_COLUMNS);
        for (Size column = start; column < end; column += TILE_COLUMNS)
            for (Size row = top; row < bottom; row += TILE_ROWS) {
                const int16_t *values = rounded + row * width;
                const int8_t *weights = codes + column * width;
                float *to = result + row * outputs + column;
                int is_pair = row + 1 < bottom;
                Vector dots = is_pair ? dot_tile(2, values, weights, width)
                                      : dot_tile(1, values, weights, width);
                __m128 factors = _mm_loadu_ps(scales + column);
                _mm_storeu_ps(to, _mm256_castps256_ps128(dots) * factors * row_scales[row]);
                if (is_pair)
                    _mm_storeu_ps(to + outputs,
                                  _mm256_extractf128_ps(dots, 1) * factors * row_scales[row + 1]);
            }
    }
}
