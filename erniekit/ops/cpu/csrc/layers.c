// RMSNorm, SwiGLU, GELU, RoPE and rounding on contiguous float32, each in one pass over memory.

#include "kernels.h"

// For fewer values, one thread is done before a second has started.
enum { MIN_PARALLEL_VALUES = 1 << 13 };

// The sum of a * b * c. `c` may be NULL.
INLINE float dot(const float *a, const float *b, const float *c, Size width) {
    Vector sum = splat(0);
    for (Size i = 0; i < width; i += LANES) {
        Vector first = load_some(a + i, width - i);
        if (c) first *= load_some(c + i, width - i);
        sum = multiply_add(first, load_some(b + i, width - i), sum);
    }
    return sum_lanes(sum);
}

INLINE float inverse_rms(const float *row, Size width, float epsilon) {
    return 1 / sqrtf(dot(row, row, NULL, width) / width + epsilon);
}

void rms_norm(const float *rows, const float *weight, float *restrict result, Size height,
              Size width, float epsilon) {
#pragma omp parallel for if (height * width >= MIN_PARALLEL_VALUES)
    for (Size row = 0; row < height; row++) {
        const float *values = rows + row * width;
        float inverse = inverse_rms(values, width, epsilon);
        for (Size i = 0; i < width; i++) result[row * width + i] = values[i] * inverse * weight[i];
    }
}

// Each of `parts` runs of rows adds the weight's gradient to its own row of `weight_grads`.
void rms_norm_backward(const float *rows, const float *weight, const float *result_grad,
                       float *restrict rows_grad, float *restrict weight_grads, Size parts,
                       Size height, Size width, float epsilon) {
#pragma omp parallel for if (height * width >= MIN_PARALLEL_VALUES)
    for (Size part = 0; part < parts; part++)
        for (Size row = height * part / parts; row < height * (part + 1) / parts; row++) {
            const float *values = rows + row * width, *grad = result_grad + row * width;
            float inverse = inverse_rms(values, width, epsilon);
            float along = dot(grad, values, weight, width) * inverse * inverse / width;
            for (Size i = 0; i < width; i++) {
                rows_grad[row * width + i] = (grad[i] * weight[i] - values[i] * along) * inverse;
                weight_grads[part * width + i] += grad[i] * values[i] * inverse;
            }
        }
}

// exp levels off, so far below 0 the quotient would be tiny and not 0.
INLINE Vector sigmoid(Vector x) { return zero_where(x < -80, 1 / (1 + exponential(-x))); }

void swiglu(const float *gate, const float *up, float *result, Size size) {
#pragma omp parallel for if (size >= MIN_PARALLEL_VALUES)
    for (Size i = 0; i < size; i += LANES) {
        Vector x = load_some(gate + i, size - i);
        store_some(result + i, size - i, x * sigmoid(x) * load_some(up + i, size - i));
    }
}

void swiglu_backward(const float *gate, const float *up, const float *result_grad, float *gate_grad,
                     float *up_grad, Size size) {
#pragma omp parallel for if (size >= MIN_PARALLEL_VALUES)
    for (Size i = 0; i < size; i += LANES) {
        Vector x = load_some(gate + i, size - i), grad = load_some(result_grad + i, size - i);
        Vector share = sigmoid(x), derivative = share * (1 + x * (1 - share));
        store_some(gate_grad + i, size - i, grad * load_some(up + i, size - i) * derivative);
        store_some(up_grad + i, size - i, grad * x * share);
    }
}

// The tanh approximation, by (1 + tanh(y)) / 2 = sigmoid(2 y).
void gelu(const float *source, float *result, Size size) {
#pragma omp parallel for if (size >= MIN_PARALLEL_VALUES)
    for (Size i = 0; i < size; i += LANES) {
        Vector x = load_some(source + i, size - i);
        Vector doubled = (float)(2 * M_2_SQRTPI * M_SQRT1_2) * x * (1 + 0.044715f * x * x);
        store_some(result + i, size - i, x * sigmoid(doubled));
    }
}

// `source` is [positions, heads, dim], and `cos` and `sin` are [positions, dim].
// `direction` is 1, or -1 to turn back.
void rope(const float *source, const float *cos, const float *sin, float *restrict result,
          Size positions, Size heads, Size dim, Size interleaved, float direction) {
#pragma omp parallel for if (positions * heads * dim >= MIN_PARALLEL_VALUES)
    for (Size row = 0; row < positions * heads; row++) {
        const float *x = source + row * dim, *c = cos + row / heads * dim,
                    *s = sin + row / heads * dim;
        float *restrict y = result + row * dim;
#define ROTATE(a, b) \
    y[a] = x[a] * c[a] - direction * x[b] * s[a], y[b] = x[b] * c[b] + direction * x[a] * s[b]
        if (interleaved)
            for (Size i = 0; i < dim; i += 2) ROTATE(i, i + 1);
        else
            for (Size i = 0; i < dim / 2; i++) ROTATE(i, i + dim / 2);
#undef ROTATE
    }
}

// Round to the nearest bfloat16, and ties to even. `source` has the bits of floats.
void round_to_bfloat16(const uint32_t *source, uint16_t *result, Size size) {
#pragma omp parallel for if (size >= MIN_PARALLEL_VALUES)
    for (Size i = 0; i < size; i++) {
        uint32_t bits = source[i];
        int is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
        result[i] = (is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
}

// As `arrays.dithered`, whose thresholds repeat after `period` values.
void dither(const uint32_t *source, uint16_t *result, Size size, const uint32_t *thresholds,
            Size period) {
#pragma omp parallel for if (size > period)
    for (Size start = 0; start < size; start += period)
        for (Size i = 0; i < MIN(period, size - start); i++)
            result[start + i] = (source[start + i] + thresholds[i]) >> 16;
}
