// Prints how many GB/s this many threads can read from memory, with the best of a few access patterns.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

typedef uint64_t Line __attribute__((vector_size(64)));
enum { LINES = 1 << 24, PASSES = 10 };  // 1 GiB: far more than any cache

static Line *memory;
static size_t threads, streams, ahead;
static volatile uint64_t sink;

static void *read_share(void *index) {
    const size_t length = LINES / threads / streams;
    const Line *share = memory + (size_t)index * length * streams;
    Line sum = {0};
    for (size_t i = 0; i < length; i++) {
        for (size_t s = 0; s < streams; s++) {
            if (ahead) __builtin_prefetch(share + s * length + i + ahead, 0, 2);
            sum += share[s * length + i];
        }
    }
    for (int i = 0; i < 8; i++) sink += sum[i];
    return NULL;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
    threads = count > 1 ? atoi(arguments[1]) : 1;
    memory = aligned_alloc(1 << 21, LINES * sizeof(Line));
    madvise(memory, LINES * sizeof(Line), MADV_HUGEPAGE);
    memset(memory, 1, LINES * sizeof(Line));
    double best = 0;
    for (streams = 1; streams <= 4; streams *= 2) {
        for (ahead = 0; ahead <= 64; ahead += 64) {
            const double start = now();
            for (int pass = 0; pass < PASSES; pass++) {
                pthread_t running[threads];
                for (size_t t = 0; t < threads; t++) pthread_create(&running[t], NULL, read_share, (void *)t);
                for (size_t t = 0; t < threads; t++) pthread_join(running[t], NULL);
            }
            const double speed = (double)PASSES * LINES * sizeof(Line) / (now() - start) / 1e9;
            best = speed > best ? speed : best;
        }
    }
    printf("%.2f\n", best);
}
