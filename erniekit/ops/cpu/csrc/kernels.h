// What the compiled kernels share: matrices and threads.
// `compiled.py` calls the kernels, and checks and allocates all that they are given.

#include <omp.h>
#include <string.h>

#include "vectors.h"

#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { CACHE_LINE = 64 };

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

// Ask for bytes from memory, into the second level of the cache.
INLINE void prefetch_bytes(const void *from, int count) {
    UNROLL
    for (int i = 0; i < count; i += CACHE_LINE) __builtin_prefetch((const char *)from + i, 0, 2);
}
