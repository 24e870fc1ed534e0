// Plain C, for any CPU. Where there is no fused multiply-add, its last bits differ from the others'.
#include <math.h>
#include <string.h>

#include "isa.h"

#define ISA isa_portable
#define ISA_NAME "portable"
enum { QUANTIZED_ROWS = 4, DENSE_ROWS = 2, TILE_QUERIES = 1, TILE_VECS = 1, Q8_BIAS = 0 };

typedef struct { float lane[LANES]; } vec;

#define EACH_LANE(value) \
    vec result; \
    for (int i = 0; i < LANES; i++) result.lane[i] = (value); \
    return result

INLINE float multiply_add(float a, float b, float c) {
#if defined(FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE uint32_t to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

// Adding 1.5 * 2^23 pushes the fraction out of a float, rounding to even. For |x| < 2^22.
INLINE float nearest(float x) { return (x + 12582912.0f) - 12582912.0f; }

INLINE float from_f16(uint16_t h) {
    const uint32_t rest = (uint32_t)(h & 0x7fff) << 13;
    const float size = rest >= 0x0f800000 ? from_bits(rest | 0x7f800000) : from_bits(rest) * 0x1p112f;
    return from_bits(to_bits(size) | (uint32_t)(h & 0x8000) << 16);
}

static uint16_t to_f16(float x) {
    const uint32_t sign = to_bits(x) >> 16 & 0x8000, bits = to_bits(x) & 0x7fffffff;
    if (!(fabsf(x) < 65520)) return (uint16_t)(sign | (x == x ? 0x7c00 : 0x7e00));
    if (fabsf(x) < 0x1p-14f) return (uint16_t)(sign | (uint32_t)nearest(fabsf(x) * 0x1p24f));
    return (uint16_t)(sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

INLINE vec v_set(float x) { EACH_LANE(x); }
INLINE vec v_load(const float *p) { EACH_LANE(p[i]); }
INLINE vec v_load_f16(const uint16_t *p) { EACH_LANE(from_f16(p[i])); }
INLINE vec v_load_bf16(const uint16_t *p) { EACH_LANE(from_bits((uint32_t)p[i] << 16)); }
INLINE void v_store(float *p, vec v) { memcpy(p, v.lane, sizeof v.lane); }
INLINE void v_store_f16(uint16_t *p, vec v) { for (int i = 0; i < LANES; i++) p[i] = to_f16(v.lane[i]); }
INLINE void v_store_i8(int8_t *p, vec v) {
    for (int i = 0; i < LANES; i++) p[i] = v.lane[i] == v.lane[i] ? (int8_t)v.lane[i] : 0;
}
INLINE vec v_add(vec a, vec b) { EACH_LANE(a.lane[i] + b.lane[i]); }
INLINE vec v_sub(vec a, vec b) { EACH_LANE(a.lane[i] - b.lane[i]); }
INLINE vec v_mul(vec a, vec b) { EACH_LANE(a.lane[i] * b.lane[i]); }
INLINE vec v_div(vec a, vec b) { EACH_LANE(a.lane[i] / b.lane[i]); }
INLINE vec v_min(vec a, vec b) { EACH_LANE(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vec v_max(vec a, vec b) { EACH_LANE(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vec v_fma(vec a, vec b, vec c) { EACH_LANE(multiply_add(a.lane[i], b.lane[i], c.lane[i])); }
INLINE vec v_round(vec v) { EACH_LANE(nearest(v.lane[i])); }
INLINE vec v_pow2(vec n) { EACH_LANE(from_bits((uint32_t)((int32_t)n.lane[i] + 127) << 23)); }
INLINE float v_largest(vec v) {
    for (int i = 1; i < LANES; i++) v.lane[0] = v.lane[i] > v.lane[0] ? v.lane[i] : v.lane[0];
    return v.lane[0];
}
INLINE float v_sum(vec v) {
    for (int apart = LANES / 2; apart > 0; apart /= 2)
        for (int i = 0; i < apart; i++) v.lane[i] += v.lane[i + apart];
    return v.lane[0];
}

// One row's group, in order.
INLINE void unpack(Format format, const uint8_t *row, int16_t *w) {
    for (int quad = 0; quad < GROUP / 4; quad++)
        for (int b = 0; b < 4; b++)
            w[4 * quad + b] = format == Q8 ? (int8_t)row[quad * 4 * PANEL + b]
                                           : row[quad / 2 * 4 * PANEL + b] >> (quad % 2 * 4) & 15;
}

INLINE void quantized_tile(Format format, const uint8_t *block, const Activations *x, int groups, int rows,
                           float out[][PANEL], Ahead *ahead) {
    memset(out, 0, rows * sizeof *out);
    for (int g = 0; g < groups; g++, x++, block += block_bytes(format)) {
        fetch_ahead(ahead);
        for (int r = 0; r < PANEL; r++) {
            const float scale = from_f16(((const uint16_t *)block)[r]);
            int16_t w[GROUP];
            unpack(format, block + PANEL * sizeof(uint16_t) + 4 * r, w);
            for (int m = 0; m < rows; m++) {
                const Activations *in = &x[m * groups];
                int32_t dot = in->offset;
                for (int k = 0; k < GROUP; k++) dot += w[k] * (int16_t)in->q[k];
                out[m][r] = multiply_add((float)dot, scale * in->scale, out[m][r]);
            }
        }
    }
}

#include "kernels.h"
