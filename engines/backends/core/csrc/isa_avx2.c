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
enum { DOT_VECS = 1, QUANTIZED_ROWS = 4, DENSE_ROWS = 3, TILE_QUERIES = 2, TILE_VECS = 2, SIGNED_BIAS = 0 };

typedef struct { __m256 low, high; } vec;

#define BINARY(name, op) INLINE vec name(vec a, vec b) { return (vec){op(a.low, b.low), op(a.high, b.high)}; }
BINARY(v_add, _mm256_add_ps) BINARY(v_sub, _mm256_sub_ps) BINARY(v_mul, _mm256_mul_ps)
BINARY(v_div, _mm256_div_ps) BINARY(v_min, _mm256_min_ps) BINARY(v_max, _mm256_max_ps)

INLINE __m256 load_f16(const uint16_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p)); }
INLINE __m256 load_bf16(const uint16_t *p) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)p)), 16));
}
INLINE __m256 load_i8(const int8_t *p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p))); }
INLINE __m256i load_u8(const uint8_t *p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p)); }
INLINE __m256 load_nibbles(const uint8_t *p, int high) {
    return _mm256_cvtepi32_ps(high ? _mm256_srli_epi32(load_u8(p), 4) : _mm256_and_si256(load_u8(p), _mm256_set1_epi32(15)));
}
INLINE __m256 load_exponents(const uint8_t *p) { return _mm256_castsi256_ps(_mm256_slli_epi32(load_u8(p), 23)); }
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
INLINE vec v_load_nibbles(const uint8_t *p, int high) { return (vec){load_nibbles(p, high), load_nibbles(p + 8, high)}; }
INLINE vec v_load_exponents(const uint8_t *p) { return (vec){load_exponents(p), load_exponents(p + 8)}; }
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

// A field's bits, moved to start at bit `to` of each byte.
INLINE __m256i load_field(const uint8_t *rows, BitField field, int to) {
    const __m256i bytes = _mm256_loadu_si256((const __m256i *)(rows + field.start));
    const __m256i moved = field.shift > to ? _mm256_srli_epi16(bytes, field.shift - to) : _mm256_slli_epi16(bytes, to - field.shift);
    return _mm256_and_si256(moved, _mm256_set1_epi8((char)(field.mask << to)));
}

// The levels of the `quad`th four inputs of 8 rows.
INLINE __m256i unpack(Format format, const uint8_t *rows, int quad) {
    const __m256i low = load_field(rows, low_field(format, quad), 0);
    if (LAYOUTS[format].looked_up) {
        const __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table_of(format)));
        return _mm256_shuffle_epi8(_mm256_add_epi8(table, _mm256_set1_epi8((char)BIAS_OF(format))), low);
    }
    if (!LAYOUTS[format].upper_bits) return low;
    return _mm256_or_si256(low, load_field(rows, upper_field(format, quad), LAYOUTS[format].low_bits));
}

// The instruction takes one side unsigned, so a signed level's sign moves to its input.
INLINE __m256i pair_products(Format format, __m256i w, __m256i inputs) {
    if (is_signed(format)) return _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(inputs, w));
    return _mm256_maddubs_epi16(w, inputs);
}

INLINE __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

INLINE __m256 finish(__m256i dot, int32_t offset) { return _mm256_cvtepi32_ps(_mm256_add_epi32(dot, _mm256_set1_epi32(offset))); }

INLINE void dot_products(Format format, const uint8_t *quads, int part, const Activations *x, int groups, int rows,
                         vec out[][DOT_VECS]) {
    const int count = GROUP / 4 / parts_of(format), run = narrow_quads(format);
    __m256i dots[QUANTIZED_ROWS][2], pairs[QUANTIZED_ROWS][2];
    UNROLL for (int m = 0; m < rows; m++) dots[m][0] = dots[m][1] = pairs[m][0] = pairs[m][1] = _mm256_setzero_si256();
    UNROLL for (int quad = part * count; quad < (part + 1) * count; quad++) {
        const __m256i w[2] = {unpack(format, quads, quad), unpack(format, quads + 32, quad)};
        UNROLL for (int m = 0; m < rows; m++) {
            int32_t four;
            memcpy(&four, x[m * groups].q + 4 * quad, 4);
            const __m256i inputs = _mm256_set1_epi32(four);
            UNROLL for (int v = 0; v < 2; v++) {
                pairs[m][v] = _mm256_add_epi16(pairs[m][v], pair_products(format, w[v], inputs));
                if ((quad + 1) % run) {
                    KEEP_IN_REGISTER(pairs[m][v]);
                } else {
                    dots[m][v] = _mm256_add_epi32(dots[m][v], widen(pairs[m][v]));
                    pairs[m][v] = _mm256_setzero_si256();
                    KEEP_IN_REGISTER(dots[m][v]);
                }
            }
        }
    }
    UNROLL for (int m = 0; m < rows; m++) {
        const int32_t offset = OFFSET_OF(format, x[m * groups], part);
        out[m][0] = (vec){finish(dots[m][0], offset), finish(dots[m][1], offset)};
    }
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
