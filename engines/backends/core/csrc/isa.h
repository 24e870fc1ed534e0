// What an instruction set provides. Each isa_*.c defines a 16-float `vec` and its integer products,
// then includes kernels.h, which writes everything else once over `vec`.
#ifndef RINGLET_ISA_H
#define RINGLET_ISA_H

#include "core.h"

#if defined(__x86_64__) || defined(_M_X64)
#define HAVE_X86 1
#elif defined(_M_ARM64) || (defined(__aarch64__) && \
    (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16))
#define HAVE_NEON 1  // older clangs hide the dot product unless the whole build targets it
#endif

#ifdef _MSC_VER
#include <intrin.h>
#define INLINE static __forceinline
#define NOINLINE static __declspec(noinline)
#define UNROLL
#define KEEP_LOOP
#define KEEP_IN_REGISTER(value)
#ifdef HAVE_X86
#define PREFETCH(address) _mm_prefetch((const char *)(address), _MM_HINT_T1)
#else
#define PREFETCH(address) __prefetch(address)
#endif
#else
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#ifdef __clang__
#define UNROLL _Pragma("unroll")
#define KEEP_LOOP _Pragma("nounroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define KEEP_LOOP _Pragma("GCC unroll 1")
#endif
#define KEEP_IN_REGISTER(value) __asm__("" : "+v"(value))  // x86: stops sums being reordered into spills
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#endif

enum { LANES = 16, CACHE_LINE = 64, ITEM_QUERIES = 32, STRIP_ROWS = 4 };

// GROUP activations. An offset cancels the bias that unsigned weights carry.
typedef struct {
    int8_t q[GROUP];
    float scale;
    int32_t offset;
    union {
        int32_t second_offset;  // Q6_K scales each half of a group apart
        float total;            // of the activations, for the minimums of Q4_K and Q5_K
    };
} Activations;

INLINE int parts_of(Format format) { return format == Q6_K ? 2 : 1; }
INLINE int32_t offset_of(const Activations *x, int part) { return part ? x->second_offset : x->offset; }

// Q5_K and Q6_K keep their upper bits after the nibbles. For the `quad`th four inputs, these give
// where those bits' bytes start, and which bit of each is the lowest.
INLINE int upper_start(Format format, int quad) { return NIBBLE_BYTES + (format == Q6_K ? quad / 4 * 4 * PANEL : 0); }
INLINE int upper_shift(Format format, int quad) { return format == Q6_K ? quad % 4 * 2 : quad; }
INLINE int upper_mask(Format format) { return format == Q6_K ? 0x30 : 0x10; }

// Memory to request while a tile computes: with each block, the first `wanted` of `step` more bytes.
// An integer, because it runs past the end of the matrix, where a prefetch is harmless and a pointer is not.
typedef struct { uintptr_t next; int step, wanted; } Ahead;

INLINE void fetch_ahead(Ahead *ahead) {
    for (int at = 0; at < ahead->wanted; at += CACHE_LINE) PREFETCH(ahead->next + at);
    ahead->next += ahead->step;
}

typedef struct {
    Format format;
    const uint8_t *weights;
    const float *x, *add;
    Activations *quantized;  // [rows][groups], for the quantized formats
    float *out;
    int rows, inputs, outputs;
} Linear;

// out += x @ weights.T, where the weights are [strips][inputs][LANES outputs].
typedef struct {
    Format format;  // F32 or BF16
    const uint8_t *weights;
    const float *x;
    float *out;
    const int32_t *x_rows, *out_rows;  // where each row lies; NULL if they lie in order
    int x_width, out_width, inputs, outputs;
} Strips;

INLINE size_t strip_bytes(Format format, int inputs) { return (size_t)inputs * LANES * (format == F32 ? 4 : 2); }

typedef struct {
    const char *name;
    void (*quantize_row)(const Linear *linear, int row);
    void (*multiply)(const Linear *linear, int first_panel, int end_panel);
    void (*rms_norm)(const float *x, const float *weight, float *out, int width, float epsilon);
    void (*gate)(const float *gates, const float *up, float *out, int width, int gelu);
    void (*soft_cap)(float *x, int width, float cap);
    void (*softmax)(float *x, int width);
    void (*add_scaled)(const float *x, float scale, float *out, int width);
    void (*rope)(float *x, const float *rotation, int heads, int head_dim, int pairs);
    void (*store_kv)(const Attention *attention, const Span *span, int kv_head);
    // Up to ITEM_QUERIES of the queries that share a KV head, counted by row and then by head.
    void (*attend)(const Attention *attention, const Span *span, int kv_head, int first_query);
    void (*quantize_block)(Format format, const float *weights, size_t stride, uint8_t *block);
    void (*add_strips)(const Strips *strips, int first_row, int end_row, int first_strip, int end_strip);
} Isa;

extern const Isa isa_avx512, isa_avx2, isa_neon, isa_portable;

const Isa *supported_isa(int rank);  // fastest first; then NULL

// Whether this CPU streams memory faster when it is left to do its own prefetching. supported_isa sets it.
extern int streams_unaided;

#endif
