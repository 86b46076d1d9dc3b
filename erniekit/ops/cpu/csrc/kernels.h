// What the compiled kernels share: vectors of eight floats under AVX2, matrices, and threads.
// `compiled.py` calls the kernels, and checks and allocates all that they are given.

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef __m256 Vector;
typedef int64_t Size;
enum { LANES = 8, CACHE_LINE = 64 };

// An item's size in bytes also says what it is.
enum { BFLOAT16 = 2, FLOAT32 = 4 };

typedef struct {
    void *values;
    Size item_size, height, width;
    // The strides, in items. One of them is 1.
    Size down, across;
} Matrix;

// result = scale * left @ right, plus the old result if `adds`, on the calling thread.
// Only `right` may be bfloat16, and `result` is never transposed.
void multiply(Matrix left, Matrix right, Matrix result, float scale, int adds);

// Within a parallel region, gives each task to the first thread that is free. This stands in for
// OpenMP's dynamic schedule, whose functions openmp.c does not have.
#define FOR_EACH_TASK(task, counter, count) \
    for (Size task; (task = __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED)) < (count);)

INLINE Size divide_up(Size size, Size part) { return (size + part - 1) / part; }
INLINE Size round_up(Size size, Size multiple) { return divide_up(size, multiple) * multiple; }

INLINE Vector splat(float value) { return _mm256_set1_ps(value); }
INLINE Vector load(const float *from) { return _mm256_loadu_ps(from); }
INLINE void store(float *to, Vector values) { _mm256_storeu_ps(to, values); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

INLINE __m256i first_lanes(Size count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// Load at most `count` values. The other lanes are 0.
INLINE Vector load_some(const float *from, Size count) {
    return count >= LANES ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store_some(float *to, Size count, Vector values) {
    if (count >= LANES) store(to, values);
    else if (count > 0) _mm256_maskstore_ps(to, first_lanes(count), values);
}

INLINE float sum_lanes(Vector values) {
    __m128 half = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

// Lane i of each half of the result is the sum of that half of vectors[i].
INLINE Vector sum_halves(const Vector vectors[4]) {
    Vector first =
        _mm256_unpacklo_ps(vectors[0], vectors[1]) + _mm256_unpackhi_ps(vectors[0], vectors[1]);
    Vector second =
        _mm256_unpacklo_ps(vectors[2], vectors[3]) + _mm256_unpackhi_ps(vectors[2], vectors[3]);
    return _mm256_shuffle_ps(first, second, 0x44) + _mm256_shuffle_ps(first, second, 0xEE);
}

INLINE float max_lanes(Vector values) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
}

// exp within 2 units of the last place. It is 0 below -80, so that no product of it is
// subnormal, which would be slow. It levels off above 88. NaN stays NaN.
INLINE Vector exponential(Vector x) {
    Vector is_tiny = _mm256_cmp_ps(x, splat(-80), _CMP_LT_OQ);
    x = _mm256_max_ps(splat(-80), _mm256_min_ps(splat(88), x));
    // x = n ln 2 + r. ln 2 is in two parts, so that r keeps its precision.
    Vector n = _mm256_round_ps(x * splat(M_LOG2E), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    Vector r = multiply_add(n, splat(-(float)M_LN2), x);
    r = multiply_add(n, splat((float)M_LN2 - M_LN2), r);
    static const float taylor[] = {1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1};
    Vector series = splat(1. / 5040);
    UNROLL
    for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
    __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
    return _mm256_andnot_ps(is_tiny, series * (Vector)_mm256_slli_epi32(exponent, 23));
}
