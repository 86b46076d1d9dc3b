// GCC turns OpenMP's pragmas into calls of these functions. Here they lead to the OpenMP that
// Paddle's own libraries run on. A second one would have its own threads, which spin on the same
// cores between kernels, and make a step a fifth slower.

#include "kernels.h"

#define HIDDEN __attribute__((visibility("hidden")))

typedef void Parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
typedef int Query(void);

static Parallel *parallel;
static Query *thread_num, *num_threads, *max_threads;

void use_openmp(Parallel *its_parallel, Query *its_thread_num, Query *its_num_threads,
                Query *its_max_threads) {
    parallel = its_parallel, thread_num = its_thread_num;
    num_threads = its_num_threads, max_threads = its_max_threads;
}

HIDDEN void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    parallel(body, data, threads, flags);
}

HIDDEN int omp_get_thread_num(void) { return thread_num(); }
HIDDEN int omp_get_num_threads(void) { return num_threads(); }
HIDDEN int omp_get_max_threads(void) { return max_threads(); }
