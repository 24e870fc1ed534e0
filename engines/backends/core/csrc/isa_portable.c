// Plain C, for any CPU. Where there is no fused multiply-add, its last bits differ from the others'.
#include <math.h>
#include <string.h>

#include "isa.h"

#define ISA isa_portable
#define ISA_NAME "portable"
// A quantized tile has one row: more would share little work, and take minutes to compile.
enum { DOT_VECS = 1, QUANTIZED_ROWS = 1, DENSE_ROWS = 2, TILE_QUERIES = 1, TILE_VECS = 1, SIGNED_BIAS = 0 };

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

// A subnormal is made by a subtraction, because arithmetic on subnormal floats is slow.
INLINE float from_f16(uint16_t h) {
    const uint32_t rest = (uint32_t)(h & 0x7fff) << 13, exponent = rest >> 23;
    const uint32_t subnormal = 0u - (exponent == 0), special = 0u - (exponent == 31);
    const float size = from_bits(rest + (112u << 23) + (special & 112u << 23) + (subnormal & 1u << 23));
    return from_bits(to_bits(size - from_bits(subnormal & 113u << 23)) | (uint32_t)(h & 0x8000) << 16);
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
INLINE vec v_load_i8(const int8_t *p) { EACH_LANE(p[i]); }
INLINE vec v_load_nibbles(const uint8_t *p, int high) { EACH_LANE(high ? p[i] >> 4 : p[i] & 15); }
INLINE vec v_load_exponents(const uint8_t *p) { EACH_LANE(from_bits((uint32_t)p[i] << 23)); }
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

// A lane's four bytes are summed apart until the end, which gives loops that a compiler can vectorize.
INLINE void dot_products(Format format, const uint8_t *quads, int part, const Activations *x, int groups, int rows,
                         vec out[][DOT_VECS]) {
    const int count = GROUP / 4 / parts_of(format);
    int32_t dots[4 * LANES] = {0};
    UNROLL for (int quad = part * count; quad < (part + 1) * count; quad++) {
        int8_t inputs[4 * LANES];
        for (int r = 0; r < LANES; r++) memcpy(inputs + 4 * r, x->q + 4 * quad, 4);
        KEEP_LOOP for (int i = 0; i < 4 * LANES; i++) dots[i] += (int16_t)(unpack_level(format, quads + i, quad) * inputs[i]);
    }
    const int32_t offset = OFFSET_OF(format, *x, part);
    for (int r = 0; r < LANES; r++)
        out[0][0].lane[r] = (float)(offset + dots[4 * r] + dots[4 * r + 1] + dots[4 * r + 2] + dots[4 * r + 3]);
}

#include "kernels.h"
