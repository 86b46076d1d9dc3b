// The most that all cores can do under AVX2: multiply-adds in registers, and reads from memory.

#include <immintrin.h>
#include <omp.h>

// Return the number of operations. Twelve independent sums hide the latency of each.
double multiply_and_add(long rounds, float *value) {
#pragma omp parallel
    {
        __m256 sums[12], factor = _mm256_set1_ps(value[0]);
        for (int i = 0; i < 12; i++) sums[i] = _mm256_set1_ps(i);
        for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 12
            for (int i = 0; i < 12; i++) sums[i] = _mm256_fmadd_ps(sums[i], factor, factor);
        }
        for (int i = 1; i < 12; i++) sums[0] += sums[i];
        value[1] = sums[0][0];
    }
    return 12. * 16 * rounds * omp_get_max_threads();
}

// Return the number of bytes.
double read_memory(long count, float *values) {
    float total = 0;
#pragma omp parallel for reduction(+ : total)
    for (long i = 0; i < count; i += 16) total += values[i];  // One value of each cache line.
    values[0] = total;
    return 4. * count;
}
