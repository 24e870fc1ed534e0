// What an instruction set provides. Each isa_*.c defines a 16-float `vec` and its integer products,
// then includes kernels.h, which writes everything else once over `vec`.
#ifndef RINGLET_ISA_H
#define RINGLET_ISA_H

#include "core.h"
#include "tables.h"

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

// GROUP activations. No format has both a bias and minimums.
typedef struct {
    int8_t q[GROUP];
    float scale;
    union {  // for each part of the group
        int32_t offsets[2];  // cancel the bias that unsigned levels carry
        float totals[2];     // of the activations, by which the minimums are multiplied
    };
} Activations;

INLINE int parts_of(Format format) { return LAYOUTS[format].parts; }

// Whether its levels may take any value of an i8. An instruction set adds its SIGNED_BIAS to those.
INLINE int is_signed(Format format) { return format == Q8 || format == IQ4_NL || format == IQ4_XS; }

// What a level carries once it is unpacked, and what cancels that in a part's sum.
#define BIAS_OF(format) (is_signed(format) ? SIGNED_BIAS : LAYOUTS[format].bias)
#define OFFSET_OF(format, x, part) (BIAS_OF(format) ? (x).offsets[part] : 0)

// One level of the `quad`th four inputs, with its format's bias. `byte` is where the first quad has that level.
INLINE int16_t unpack_level(Format format, const uint8_t *byte, int quad) {
    const int low_bits = LAYOUTS[format].low_bits;
    const BitField low = low_field(format, quad), upper = upper_field(format, quad);
    if (format == Q8) return (int8_t)byte[low.start];
    const int bits = byte[low.start] >> low.shift & low.mask;
    if (LAYOUTS[format].looked_up) return (int16_t)(table_of(format)[bits] + LAYOUTS[format].bias);
    if (!LAYOUTS[format].upper_bits) return (int16_t)bits;
    return (int16_t)(bits | (byte[upper.start] >> upper.shift & upper.mask) << low_bits);
}

// Without VNNI, x86 sums products two by two in 16 bits. This is how many quads such a sum can hold.
INLINE int narrow_quads(Format format) {
    const int bits = format == MXFP4 ? 5 : LAYOUTS[format].low_bits + LAYOUTS[format].upper_bits;
    if (is_signed(format) || bits > 6) return 1;
    return min_int(GROUP / 4 / parts_of(format), 128 >> bits);
}

// Memory to request while a tile computes: with each block, the first `wanted` of `step` more bytes.
// An integer, because it runs past the end of the matrix, where a prefetch is harmless and a pointer is not.
// With `in_order`, a quantized tile also reads each block's cache lines from first to last before it uses them.
typedef struct { uintptr_t next; int step, wanted, in_order; } Ahead;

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
    // One key head and its value heads, in place in the segment's target.
    void (*delta_rule)(const DeltaNet *net, const Segment *segment, int key_head);
    void (*sigmoid_gate)(float *x, const float *gates, int width, int one_gate);
} Isa;

extern const Isa isa_avx512, isa_avx512bw, isa_avx2, isa_neon, isa_portable;

const Isa *supported_isa(int rank);  // fastest first; then NULL

// Whether this CPU streams memory faster when it is left to do its own prefetching. supported_isa sets it.
extern int streams_unaided;

#endif
