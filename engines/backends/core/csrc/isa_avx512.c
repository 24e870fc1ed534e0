// AVX-512 with VNNI: Zen 4 and later, Ice Lake and later Xeons. isa_avx512bw.c builds it without.
#include "isa.h"

#ifdef HAVE_X86
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__) && defined(WITHOUT_VNNI)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))), apply_to = function)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__) && defined(WITHOUT_VNNI)
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c")
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,fma,f16c")
#endif

#ifdef WITHOUT_VNNI
#define ISA isa_avx512bw
#define ISA_NAME "avx512bw"
enum { QUANTIZED_ROWS = 6, SIGNED_BIAS = 0 };
#else
#define ISA isa_avx512
#define ISA_NAME "avx512"
enum { QUANTIZED_ROWS = 8, SIGNED_BIAS = 128 };
#endif
enum { DOT_VECS = 2, DENSE_ROWS = 8, TILE_QUERIES = 4, TILE_VECS = 4 };

typedef __m512 vec;
INLINE vec v_set(float x) { return _mm512_set1_ps(x); }
INLINE vec v_load(const float *p) { return _mm512_loadu_ps(p); }
INLINE vec v_load_f16(const uint16_t *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p)); }
INLINE vec v_load_bf16(const uint16_t *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)p)), 16));
}
INLINE vec v_load_i8(const int8_t *p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p))); }
INLINE __m512i load_u8(const uint8_t *p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)); }
INLINE vec v_load_nibbles(const uint8_t *p, int high) {
    return _mm512_cvtepi32_ps(high ? _mm512_srli_epi32(load_u8(p), 4) : _mm512_and_si512(load_u8(p), _mm512_set1_epi32(15)));
}
INLINE vec v_load_exponents(const uint8_t *p) { return _mm512_castsi512_ps(_mm512_slli_epi32(load_u8(p), 23)); }
INLINE void v_store(float *p, vec v) { _mm512_storeu_ps(p, v); }
INLINE void v_store_f16(uint16_t *p, vec v) { _mm256_storeu_si256((__m256i *)p, _mm512_cvtps_ph(v, 0)); }
INLINE void v_store_i8(int8_t *p, vec v) { _mm_storeu_si128((__m128i *)p, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(v))); }
INLINE vec v_add(vec a, vec b) { return _mm512_add_ps(a, b); }
INLINE vec v_sub(vec a, vec b) { return _mm512_sub_ps(a, b); }
INLINE vec v_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }
INLINE vec v_div(vec a, vec b) { return _mm512_div_ps(a, b); }
INLINE vec v_min(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec v_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec v_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec v_round(vec v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE vec v_pow2(vec n) { return _mm512_scalef_ps(v_set(1), n); }
INLINE float v_largest(vec v) { return _mm512_reduce_max_ps(v); }
INLINE float v_sum(vec v) {
    const __m256 eight = _mm256_add_ps(_mm512_castps512_ps256(v), _mm512_extractf32x8_ps(v, 1));
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

// A field's bits, moved to start at bit `to` of each byte.
INLINE __m512i load_field(const uint8_t *rows, BitField field, int to) {
    const __m512i bytes = _mm512_loadu_si512(rows + field.start);
    const __m512i moved = field.shift > to ? _mm512_srli_epi16(bytes, field.shift - to) : _mm512_slli_epi16(bytes, to - field.shift);
    return _mm512_and_si512(moved, _mm512_set1_epi8((char)(field.mask << to)));
}

// The levels of the `quad`th four inputs of 16 rows.
INLINE __m512i unpack(Format format, const uint8_t *rows, int quad) {
    const __m512i low = load_field(rows, low_field(format, quad), 0), bias = _mm512_set1_epi8((char)BIAS_OF(format));
    if (format == Q8) return _mm512_xor_si512(low, bias);
    if (LAYOUTS[format].looked_up) {
        const __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table_of(format)));
        return _mm512_shuffle_epi8(_mm512_add_epi8(table, bias), low);
    }
    if (!LAYOUTS[format].upper_bits) return low;
    return _mm512_or_si512(low, load_field(rows, upper_field(format, quad), LAYOUTS[format].low_bits));
}

// Adds a quad's products to `dot`. Without VNNI they wait in `pairs` for as long as 16 bits can hold them.
INLINE void accumulate(Format format, int quad, __m512i w, __m512i inputs, __m512i *pairs, __m512i *dot) {
#ifdef WITHOUT_VNNI
    if (is_signed(format)) {  // the instruction takes one side unsigned, so the sign moves to the input
        inputs = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(w), _mm512_setzero_si512(), inputs);
        w = _mm512_abs_epi8(w);
    }
    *pairs = _mm512_add_epi16(*pairs, _mm512_maddubs_epi16(w, inputs));
    if ((quad + 1) % narrow_quads(format)) {
        KEEP_IN_REGISTER(*pairs);
    } else {
        *dot = _mm512_add_epi32(*dot, _mm512_madd_epi16(*pairs, _mm512_set1_epi16(1)));
        *pairs = _mm512_setzero_si512();
        KEEP_IN_REGISTER(*dot);
    }
#else
    *dot = _mm512_dpbusd_epi32(*dot, w, inputs);
#endif
}

INLINE void dot_products(Format format, const uint8_t *quads, int part, const Activations *x, int groups, int rows,
                         vec out[][DOT_VECS]) {
    const int count = GROUP / 4 / parts_of(format);
    __m512i dots[QUANTIZED_ROWS][2], pairs[QUANTIZED_ROWS][2];
    UNROLL for (int m = 0; m < rows; m++) {
        dots[m][0] = dots[m][1] = _mm512_set1_epi32(OFFSET_OF(format, x[m * groups], part));
        pairs[m][0] = pairs[m][1] = _mm512_setzero_si512();
    }
    UNROLL for (int quad = part * count; quad < (part + 1) * count; quad++) {
        const __m512i w0 = unpack(format, quads, quad), w1 = unpack(format, quads + 4 * LANES, quad);
        UNROLL for (int m = 0; m < rows; m++) {
            int32_t four;
            memcpy(&four, x[m * groups].q + 4 * quad, 4);
            const __m512i inputs = _mm512_set1_epi32(four);
            accumulate(format, quad, w0, inputs, &pairs[m][0], &dots[m][0]);
            accumulate(format, quad, w1, inputs, &pairs[m][1], &dots[m][1]);
        }
    }
    UNROLL for (int m = 0; m < rows; m++) UNROLL for (int v = 0; v < 2; v++) out[m][v] = _mm512_cvtepi32_ps(dots[m][v]);
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
