// AVX2 with FMA and F16C: x86 since Haswell and Zen.
#include "isa.h"

#ifdef HAVE_X86
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c")
#endif

#define ISA isa_avx2
#define ISA_NAME "avx2"
enum { DOT_VECS = 1, QUANTIZED_ROWS = 4, DENSE_ROWS = 3, TILE_QUERIES = 2, TILE_VECS = 2, Q8_BIAS = 0 };

typedef struct { __m256 low, high; } vec;

#define BINARY(name, op) INLINE vec name(vec a, vec b) { return (vec){op(a.low, b.low), op(a.high, b.high)}; }
BINARY(v_add, _mm256_add_ps) BINARY(v_sub, _mm256_sub_ps) BINARY(v_mul, _mm256_mul_ps)
BINARY(v_div, _mm256_div_ps) BINARY(v_min, _mm256_min_ps) BINARY(v_max, _mm256_max_ps)

INLINE __m256 load_f16(const uint16_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p)); }
INLINE __m256 load_bf16(const uint16_t *p) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)p)), 16));
}
INLINE __m256 load_i8(const int8_t *p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p))); }
INLINE __m256 nearest(__m256 v) { return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE __m256 pow2(__m256 n) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23));
}
INLINE __m128i to_i16(__m256 v) {
    const __m256i ints = _mm256_cvtps_epi32(v);
    return _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
}

INLINE vec v_set(float x) { return (vec){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE vec v_load(const float *p) { return (vec){_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
INLINE vec v_load_f16(const uint16_t *p) { return (vec){load_f16(p), load_f16(p + 8)}; }
INLINE vec v_load_bf16(const uint16_t *p) { return (vec){load_bf16(p), load_bf16(p + 8)}; }
INLINE vec v_load_i8(const int8_t *p) { return (vec){load_i8(p), load_i8(p + 8)}; }
INLINE void v_store(float *p, vec v) { _mm256_storeu_ps(p, v.low), _mm256_storeu_ps(p + 8, v.high); }
INLINE void v_store_f16(uint16_t *p, vec v) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(v.low, 0));
    _mm_storeu_si128((__m128i *)(p + 8), _mm256_cvtps_ph(v.high, 0));
}
INLINE void v_store_i8(int8_t *p, vec v) { _mm_storeu_si128((__m128i *)p, _mm_packs_epi16(to_i16(v.low), to_i16(v.high))); }
INLINE vec v_fma(vec a, vec b, vec c) {
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
INLINE vec v_round(vec v) { return (vec){nearest(v.low), nearest(v.high)}; }
INLINE vec v_pow2(vec n) { return (vec){pow2(n.low), pow2(n.high)}; }

#define REDUCE(name, op) \
    INLINE float name(vec v) { \
        const __m256 eight = _mm256_##op##_ps(v.low, v.high); \
        const __m128 four = _mm_##op##_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)); \
        const __m128 two = _mm_##op##_ps(four, _mm_movehl_ps(four, four)); \
        return _mm_cvtss_f32(_mm_##op##_ss(two, _mm_movehdup_ps(two))); \
    }
REDUCE(v_sum, add) REDUCE(v_largest, max)

// The `quad`th four inputs of 8 rows: signed for Q8, and otherwise unsigned.
INLINE __m256i unpack(Format format, const uint8_t *rows, int quad) {
    if (format == Q8) return _mm256_loadu_si256((const __m256i *)(rows + quad * 4 * PANEL));
    const __m256i both = _mm256_loadu_si256((const __m256i *)(rows + quad / 2 * 4 * PANEL));
    const __m256i low = _mm256_and_si256(quad % 2 ? _mm256_srli_epi16(both, 4) : both, _mm256_set1_epi8(15));
    if (format < Q5_K) return low;
    const __m256i bits = _mm256_loadu_si256((const __m256i *)(rows + upper_start(format, quad)));
    const int shift = upper_shift(format, quad);
    const __m256i moved = shift > 4 ? _mm256_srli_epi16(bits, shift - 4) : _mm256_slli_epi16(bits, 4 - shift);
    return _mm256_or_si256(low, _mm256_and_si256(moved, _mm256_set1_epi8((char)upper_mask(format))));
}

INLINE __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Four bits can be summed over a whole group in 16: 16 products of 15 x 127 fit. More must widen at
// once. Q8 moves each weight's sign to its input, because the instruction takes one side unsigned.
INLINE int stays_narrow(Format format) { return format == Q4 || format == Q4_K; }

INLINE __m256i accumulate(Format format, __m256i dot, __m256i w, __m256i inputs) {
    const __m256i pairs = format == Q8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(inputs, w))
                                       : _mm256_maddubs_epi16(w, inputs);
    return stays_narrow(format) ? _mm256_add_epi16(dot, pairs) : _mm256_add_epi32(dot, widen(pairs));
}

INLINE __m256 finish(Format format, __m256i dot, int32_t offset) {
    if (stays_narrow(format)) dot = widen(dot);
    return _mm256_cvtepi32_ps(format == Q4 || format == Q6_K ? _mm256_add_epi32(dot, _mm256_set1_epi32(offset)) : dot);
}

INLINE void dot_products(Format format, const uint8_t *quads, int part, const Activations *x, int groups, int rows,
                         vec out[][DOT_VECS]) {
    const int count = GROUP / 4 / parts_of(format);
    __m256i dots[QUANTIZED_ROWS][2];
    UNROLL for (int m = 0; m < rows; m++) dots[m][0] = dots[m][1] = _mm256_setzero_si256();
    UNROLL for (int quad = part * count; quad < (part + 1) * count; quad++) {
        const __m256i w0 = unpack(format, quads, quad), w1 = unpack(format, quads + 32, quad);
        UNROLL for (int m = 0; m < rows; m++) {
            int32_t four;
            memcpy(&four, x[m * groups].q + 4 * quad, 4);
            const __m256i inputs = _mm256_set1_epi32(four);
            dots[m][0] = accumulate(format, dots[m][0], w0, inputs);
            dots[m][1] = accumulate(format, dots[m][1], w1, inputs);
            KEEP_IN_REGISTER(dots[m][0]);
            KEEP_IN_REGISTER(dots[m][1]);
        }
    }
    UNROLL for (int m = 0; m < rows; m++) {
        const int32_t offset = offset_of(&x[m * groups], part);
        out[m][0] = (vec){finish(format, dots[m][0], offset), finish(format, dots[m][1], offset)};
    }
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
