// The C core: the decoder's operations for CPUs. Nothing here knows of Python or torch.
//
// Every output is computed by one thread, in an order fixed by its own row and position. So a
// row's bits don't depend on the other rows, on the thread count or on the width of the vectors.
// The compiler must not fuse or reorder floating-point arithmetic on its own (see setup.py).
#ifndef RINGLET_CORE_H
#define RINGLET_CORE_H

#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 32,        // output rows stored, and computed, together
    GROUP = 32,        // inputs that share a scale
    PAGE_TOKENS = 16,  // positions in a KV page
    MAX_HEAD_DIM = 256,
};

// A matrix is [panels][groups] blocks of PANEL x GROUP weights. docs/kernels.md draws the blocks.
typedef enum { F32, BF16, Q8, Q4 } Format;

static inline size_t block_bytes(Format format) {
    const size_t weights = PANEL * GROUP, scales = PANEL * sizeof(uint16_t);
    return format == F32 ? 4 * weights : format == BF16 ? 2 * weights
         : format == Q8 ? scales + weights : scales + weights / 2;
}

static inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
static inline int min_int(int a, int b) { return a < b ? a : b; }

// The rows of a batch that belong to one sequence.
typedef struct { int32_t first_row, rows, position, first_page; } Span;

typedef struct {
    const float *qkv;  // [rows][heads + 2 * kv_heads][head_dim]
    void *cache;       // [page][kv_head]{keys [padded dim][PAGE_TOKENS], values [PAGE_TOKENS][padded dim]}
    const Span *spans;
    const int32_t *pages;  // every span's page numbers, end to end
    float *out;            // [rows][heads][head_dim]
    int span_count, heads, kv_heads, head_dim;
    int half;  // the cache holds f16, not f32
    float scale;
} Attention;

typedef struct Core Core;  // an instruction set, threads and scratch space; one caller at a time

const char *core_instruction_set(int rank);  // those this CPU runs, fastest first; then NULL
Core *core_open(const char *instruction_set, int threads);  // NULL if it can't be had
void core_close(Core *core);

// out[rows][outputs] = x[rows][inputs] @ weights.T (+ add, unless NULL). Nonzero: out of memory.
int core_linear(Core *core, Format format, const uint8_t *weights, const float *x, const float *add,
                float *out, int rows, int inputs, int outputs);
void core_rms_norm(Core *core, const float *x, const float *weight, float *out, int rows, int width,
                   float epsilon);
// out[rows][width] = silu(gate) * up, where a row of x is the gate and then up.
void core_swiglu(Core *core, const float *x, float *out, int rows, int width);
// out[rows] = {cos[pairs], sin[pairs]} of position * frequency.
void core_rotation(const int32_t *positions, const float *frequencies, float *out, int rows, int pairs);
// Rotates the first `heads` heads of each row in place.
void core_rope(Core *core, float *x, const float *rotation, int rows, int width, int heads, int head_dim);
// Stores the batch's keys and values in their pages, then attends causally.
void core_attend(Core *core, const Attention *attention);
// Quantizes weights[panels * PANEL][groups * GROUP] to Q8 or Q4 blocks.
void core_quantize(Core *core, Format format, const float *weights, uint8_t *out, int panels, int groups);

#endif
