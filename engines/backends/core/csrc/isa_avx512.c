// AVX-512 with VNNI: Zen 4 and later, Ice Lake and later Xeons.
#include "isa.h"

#ifdef HAVE_X86
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,fma,f16c")
#endif

#define ISA isa_avx512
#define ISA_NAME "avx512"
enum { DOT_VECS = 2, QUANTIZED_ROWS = 8, DENSE_ROWS = 8, TILE_QUERIES = 4, TILE_VECS = 4, Q8_BIAS = 128 };

typedef __m512 vec;
INLINE vec v_set(float x) { return _mm512_set1_ps(x); }
INLINE vec v_load(const float *p) { return _mm512_loadu_ps(p); }
INLINE vec v_load_f16(const uint16_t *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p)); }
INLINE vec v_load_bf16(const uint16_t *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)p)), 16));
}
INLINE vec v_load_i8(const int8_t *p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p))); }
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

// The `quad`th four inputs of 16 rows, as unsigned bytes.
INLINE __m512i unpack(Format format, const uint8_t *rows, int quad) {
    if (format == Q8) return _mm512_xor_si512(_mm512_loadu_si512(rows + quad * 4 * PANEL), _mm512_set1_epi8(-128));
    const __m512i both = _mm512_loadu_si512(rows + quad / 2 * 4 * PANEL);
    const __m512i low = _mm512_and_si512(quad % 2 ? _mm512_srli_epi16(both, 4) : both, _mm512_set1_epi8(15));
    if (format < Q5_K) return low;
    const __m512i bits = _mm512_loadu_si512(rows + upper_start(format, quad));
    const int shift = upper_shift(format, quad);
    const __m512i moved = shift > 4 ? _mm512_srli_epi16(bits, shift - 4) : _mm512_slli_epi16(bits, 4 - shift);
    return _mm512_or_si512(low, _mm512_and_si512(moved, _mm512_set1_epi8((char)upper_mask(format))));
}

INLINE void dot_products(Format format, const uint8_t *quads, int part, const Activations *x, int groups, int rows,
                         vec out[][DOT_VECS]) {
    const int count = GROUP / 4 / parts_of(format);
    __m512i dots[QUANTIZED_ROWS][2];
    UNROLL for (int m = 0; m < rows; m++) dots[m][0] = dots[m][1] = _mm512_set1_epi32(offset_of(&x[m * groups], part));
    UNROLL for (int quad = part * count; quad < (part + 1) * count; quad++) {
        const __m512i w0 = unpack(format, quads, quad), w1 = unpack(format, quads + 4 * LANES, quad);
        UNROLL for (int m = 0; m < rows; m++) {
            int32_t four;
            memcpy(&four, x[m * groups].q + 4 * quad, 4);
            const __m512i inputs = _mm512_set1_epi32(four);
            dots[m][0] = _mm512_dpbusd_epi32(dots[m][0], w0, inputs);
            dots[m][1] = _mm512_dpbusd_epi32(dots[m][1], w1, inputs);
        }
    }
    UNROLL for (int m = 0; m < rows; m++) UNROLL for (int v = 0; v < 2; v++) out[m][v] = _mm512_cvtepi32_ps(dots[m][v]);
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
