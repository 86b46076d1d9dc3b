// Vectors of floats. The kernels are compiled once for AVX2 and once for AVX-512, and this file has
// all the instructions that differ.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifdef __AVX512VNNI__
#define LANES 16
#define INTRINSIC(name) _mm512_##name
typedef __m512 Vector;
typedef __m512i_u Bits;
typedef __m256i_u HalfBits;
#else
#define LANES 8
#define INTRINSIC(name) _mm256_##name
typedef __m256 Vector;
typedef __m256i_u Bits;
typedef __m128i_u HalfBits;
#endif

typedef int64_t Size;
typedef int32_t Integers __attribute__((vector_size(sizeof(Vector))));

INLINE Vector splat(float value) { return INTRINSIC(set1_ps)(value); }
INLINE Vector load(const float *from) { return INTRINSIC(loadu_ps)(from); }
INLINE void store(float *to, Vector values) { INTRINSIC(storeu_ps)(to, values); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return INTRINSIC(fmadd_ps)(a, b, c); }
// Both return `b` if either is NaN.
INLINE Vector maximum(Vector a, Vector b) { return INTRINSIC(max_ps)(a, b); }
INLINE Vector minimum(Vector a, Vector b) { return INTRINSIC(min_ps)(a, b); }
INLINE Vector zero_where(Integers mask, Vector values) {
    return (Vector)((Integers)values & ~mask);
}
INLINE Integers rounded(Vector values) { return (Integers)INTRINSIC(cvtps_epi32)(values); }
INLINE Vector as_floats(Integers values) { return INTRINSIC(cvtepi32_ps)((Bits)values); }

// A bfloat16 is the upper half of a float32.
INLINE Vector load_bfloat16(const void *from) {
    return (Vector)((Integers)INTRINSIC(cvtepu16_epi32)(*(const HalfBits *)from) << 16);
}

// Load 2 * LANES values of int8 as int16.
INLINE Bits load_int8(const int8_t *from) {
    return INTRINSIC(cvtepi8_epi16)(*(const HalfBits *)from);
}

#if LANES == 16

// Load at most `count` values, which is positive. The other lanes are 0.
INLINE Vector load_masked(const float *from, Size count) {
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}

INLINE void store_masked(float *to, Size count, Vector values) {
    _mm512_mask_storeu_ps(to, (1u << count) - 1, values);
}

INLINE void store_int16(int16_t *to, Integers values) {
    *(HalfBits *)to = _mm512_cvtsepi32_epi16((Bits)values);
}

// Each lane adds two products of int16.
INLINE Integers multiply_add_int16(Bits a, Bits b, Integers sums) {
    return (Integers)_mm512_dpwssd_epi32((Bits)sums, a, b);
}

// A block is four lanes. Return the sum of the blocks.
INLINE __m128 sum_blocks(Vector values) {
    __m256 half = _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

INLINE float max_lanes(Vector values) { return _mm512_reduce_max_ps(values); }

// Transpose the blocks of every fourth vector.
INLINE void transpose_blocks(const Vector *from, Vector *to) {
    Vector first = _mm512_shuffle_f32x4(from[0], from[4], 0x44);
    Vector second = _mm512_shuffle_f32x4(from[8], from[12], 0x44);
    to[0] = _mm512_shuffle_f32x4(first, second, 0x88);
    to[4] = _mm512_shuffle_f32x4(first, second, 0xDD);
    first = _mm512_shuffle_f32x4(from[0], from[4], 0xEE);
    second = _mm512_shuffle_f32x4(from[8], from[12], 0xEE);
    to[8] = _mm512_shuffle_f32x4(first, second, 0x88);
    to[12] = _mm512_shuffle_f32x4(first, second, 0xDD);
}

#else  // The same functions under AVX2.

INLINE Bits first_lanes(Size count) {
    return (Bits)((Integers){0, 1, 2, 3, 4, 5, 6, 7} < (int)count);
}

INLINE Vector load_masked(const float *from, Size count) {
    return _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store_masked(float *to, Size count, Vector values) {
    _mm256_maskstore_ps(to, first_lanes(count), values);
}

INLINE void store_int16(int16_t *to, Integers values) {
    __m128i upper = _mm256_extracti128_si256((Bits)values, 1);
    *(HalfBits *)to = _mm_packs_epi32(_mm256_castsi256_si128((Bits)values), upper);
}

INLINE Integers multiply_add_int16(Bits a, Bits b, Integers sums) {
    return sums + (Integers)_mm256_madd_epi16(a, b);
}

INLINE __m128 sum_blocks(Vector values) {
    return _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
}

INLINE float max_lanes(Vector values) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
}

INLINE void transpose_blocks(const Vector *from, Vector *to) {
    to[0] = _mm256_permute2f128_ps(from[0], from[4], 0x20);
    to[4] = _mm256_permute2f128_ps(from[0], from[4], 0x31);
}

#endif

// Load at most `count` values. The other lanes are 0.
INLINE Vector load_some(const float *from, Size count) {
    if (count >= LANES) return load(from);
    return count > 0 ? load_masked(from, count) : splat(0);
}

INLINE void store_some(float *to, Size count, Vector values) {
    if (count >= LANES) store(to, values);
    else if (count > 0) store_masked(to, count, values);
}

INLINE float sum_lanes(Vector values) {
    __m128 four = sum_blocks(values);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
}

// Lane i of the result is the sum of the lanes of vectors[i].
INLINE __m128 sum_each(const Vector vectors[4]) {
    Vector pairs[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
        Vector a = vectors[2 * i], b = vectors[2 * i + 1];
        pairs[i] = INTRINSIC(unpacklo_ps)(a, b) + INTRINSIC(unpackhi_ps)(a, b);
    }
    return sum_blocks(INTRINSIC(shuffle_ps)(pairs[0], pairs[1], 0x44) +
                      INTRINSIC(shuffle_ps)(pairs[0], pairs[1], 0xEE));
}

INLINE void transpose(Vector rows[LANES]) {
    Vector pairs[LANES], fours[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = INTRINSIC(unpacklo_ps)(rows[i], rows[i + 1]);
        pairs[i + 1] = INTRINSIC(unpackhi_ps)(rows[i], rows[i + 1]);
    }
    UNROLL
    for (int i = 0; i < LANES / 2; i++) {
        int first = i / 2 * 4 + i % 2;
        fours[2 * i] = INTRINSIC(shuffle_ps)(pairs[first], pairs[first + 2], 0x44);
        fours[2 * i + 1] = INTRINSIC(shuffle_ps)(pairs[first], pairs[first + 2], 0xEE);
    }
    UNROLL
    for (int i = 0; i < 4; i++) transpose_blocks(fours + i, rows + i);
}

// exp within 2 units of the last place. It is 0 below -80, so that no product of it is
// subnormal, which would be slow. It levels off above 88. NaN stays NaN.
INLINE Vector exponential(Vector x) {
    Integers is_tiny = x < -80;
    x = maximum(splat(-80), minimum(splat(88), x));
    // x = n ln 2 + r. ln 2 is in two parts, so that r keeps its precision.
    Integers n = rounded(x * splat(M_LOG2E));
    Vector r = multiply_add(as_floats(n), splat(-(float)M_LN2), x);
    r = multiply_add(as_floats(n), splat((float)M_LN2 - M_LN2), r);
    static const float taylor[] = {1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1};
    Vector series = splat(1. / 5040);
    UNROLL
    for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
    return zero_where(is_tiny, series * (Vector)((n + 127) << 23));
}
