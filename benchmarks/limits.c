// The most that all cores can do: multiply-adds in registers, and reads from memory.

#include <immintrin.h>
#include <omp.h>

// As wide as the instructions that it is compiled for.
typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));

// Return the number of operations. Twelve independent sums hide the latency of each.
double multiply_and_add(long rounds, float *value) {
#pragma omp parallel
    {
        Vector sums[12], factor = value[0] + (Vector){0};
        for (int i = 0; i < 12; i++) sums[i] = factor * (float)i;
        for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 12
            for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
        }
        for (int i = 1; i < 12; i++) sums[0] += sums[i];
        value[1] = sums[0][0];
    }
    return 12. * 2 * sizeof(Vector) / sizeof(float) * rounds * omp_get_max_threads();
}

#ifdef __AVX512BF16__
// The same in bfloat16, where each lane adds two products. The instruction has a longer latency.
double multiply_and_add_bfloat16(long rounds, float *value) {
#pragma omp parallel
    {
        Vector sums[24], factor = value[0] + (Vector){0};
        for (int i = 0; i < 24; i++) sums[i] = factor * (float)i;
        for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
            for (int i = 0; i < 24; i++)
                sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)factor, (__m512bh)factor);
        }
        for (int i = 1; i < 24; i++) sums[0] += sums[i];
        value[1] = sums[0][0];
    }
    return 24. * 4 * sizeof(Vector) / sizeof(float) * rounds * omp_get_max_threads();
}
#endif

// Return the number of bytes.
double read_memory(long count, float *values) {
    float total = 0;
#pragma omp parallel for reduction(+ : total)
    for (long i = 0; i < count; i += 16) total += values[i];  // One value of each cache line.
    values[0] = total;
    return 4. * count;
}
