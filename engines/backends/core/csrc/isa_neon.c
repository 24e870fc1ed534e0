// NEON with the dot-product extension: Apple silicon, Snapdragon X, Raspberry Pi 5, Graviton 2.
#include "isa.h"

#ifdef HAVE_NEON
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#if defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif defined(__GNUC__) && !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define ISA isa_neon
#define ISA_NAME "neon"
enum { DOT_VECS = 1, QUANTIZED_ROWS = 4, DENSE_ROWS = 3, TILE_QUERIES = 2, TILE_VECS = 2, SIGNED_BIAS = 0 };

typedef struct { float32x4_t part[4]; } vec;

#define EACH_PART(value) \
    vec result; \
    UNROLL for (int i = 0; i < 4; i++) result.part[i] = (value); \
    return result

INLINE float32x4_t load_f16(const uint16_t *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE int16x8_t to_i16(float32x4_t a, float32x4_t b) {
    return vcombine_s16(vqmovn_s32(vcvtnq_s32_f32(a)), vqmovn_s32(vcvtnq_s32_f32(b)));
}

INLINE vec v_set(float x) { EACH_PART(vdupq_n_f32(x)); }
INLINE vec v_load(const float *p) { EACH_PART(vld1q_f32(p + 4 * i)); }
INLINE vec v_load_f16(const uint16_t *p) { EACH_PART(load_f16(p + 4 * i)); }
INLINE vec v_load_bf16(const uint16_t *p) { EACH_PART(vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(p + 4 * i), 16))); }
INLINE vec v_load_i8(const int8_t *p) {
    const int16x8_t halves[2] = {vmovl_s8(vld1_s8(p)), vmovl_s8(vld1_s8(p + 8))};
    EACH_PART(vcvtq_f32_s32(vmovl_s16(i % 2 ? vget_high_s16(halves[i / 2]) : vget_low_s16(halves[i / 2]))));
}
INLINE uint32x4_t widen_part(uint8x16_t bytes, int i) {
    const uint16x8_t half = vmovl_u8(i / 2 ? vget_high_u8(bytes) : vget_low_u8(bytes));
    return vmovl_u16(i % 2 ? vget_high_u16(half) : vget_low_u16(half));
}
INLINE vec v_load_nibbles(const uint8_t *p, int high) {
    const uint8x16_t nibbles = high ? vshrq_n_u8(vld1q_u8(p), 4) : vandq_u8(vld1q_u8(p), vdupq_n_u8(15));
    EACH_PART(vcvtq_f32_u32(widen_part(nibbles, i)));
}
INLINE vec v_load_exponents(const uint8_t *p) { EACH_PART(vreinterpretq_f32_u32(vshlq_n_u32(widen_part(vld1q_u8(p), i), 23))); }
INLINE void v_store(float *p, vec v) { UNROLL for (int i = 0; i < 4; i++) vst1q_f32(p + 4 * i, v.part[i]); }
INLINE void v_store_f16(uint16_t *p, vec v) {
    UNROLL for (int i = 0; i < 4; i++) vst1_u16(p + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(v.part[i])));
}
INLINE void v_store_i8(int8_t *p, vec v) {
    vst1q_s8(p, vcombine_s8(vqmovn_s16(to_i16(v.part[0], v.part[1])), vqmovn_s16(to_i16(v.part[2], v.part[3]))));
}
INLINE vec v_add(vec a, vec b) { EACH_PART(vaddq_f32(a.part[i], b.part[i])); }
INLINE vec v_sub(vec a, vec b) { EACH_PART(vsubq_f32(a.part[i], b.part[i])); }
INLINE vec v_mul(vec a, vec b) { EACH_PART(vmulq_f32(a.part[i], b.part[i])); }
INLINE vec v_div(vec a, vec b) { EACH_PART(vdivq_f32(a.part[i], b.part[i])); }
INLINE vec v_min(vec a, vec b) { EACH_PART(vminq_f32(a.part[i], b.part[i])); }
INLINE vec v_max(vec a, vec b) { EACH_PART(vmaxq_f32(a.part[i], b.part[i])); }
INLINE vec v_fma(vec a, vec b, vec c) { EACH_PART(vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
INLINE vec v_round(vec v) { EACH_PART(vrndnq_f32(v.part[i])); }
INLINE vec v_pow2(vec n) {
    EACH_PART(vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(vcvtnq_s32_f32(n.part[i]), vdupq_n_s32(127)), 23)));
}
INLINE float v_largest(vec v) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(v.part[0], v.part[2]), vmaxq_f32(v.part[1], v.part[3])));
}
INLINE float v_sum(vec v) {
    const float32x4_t four = vaddq_f32(vaddq_f32(v.part[0], v.part[2]), vaddq_f32(v.part[1], v.part[3]));
    return vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)));
}

INLINE uint8x16_t low_bits(const uint8_t *rows, BitField field) {
    const uint8x16_t bytes = vld1q_u8(rows + field.start);
    const uint8x16_t moved = field.shift == 6 ? vshrq_n_u8(bytes, 6) : field.shift == 4 ? vshrq_n_u8(bytes, 4)
                           : field.shift == 2 ? vshrq_n_u8(bytes, 2) : bytes;
    return field.mask == 255 >> field.shift ? moved : vandq_u8(moved, vdupq_n_u8((uint8_t)field.mask));
}

// The levels of the `quad`th four inputs of 4 rows.
INLINE int8x16_t unpack(Format format, const uint8_t *rows, int quad) {
    const uint8x16_t low = low_bits(rows, low_field(format, quad));
    if (LAYOUTS[format].looked_up)
        return vqtbl1q_s8(vaddq_s8(vld1q_s8(table_of(format)), vdupq_n_s8((int8_t)BIAS_OF(format))), low);
    if (!LAYOUTS[format].upper_bits) return vreinterpretq_s8_u8(low);
    const BitField upper = upper_field(format, quad);
    const int to = LAYOUTS[format].low_bits;
    const uint8x16_t moved = vshlq_u8(vld1q_u8(rows + upper.start), vdupq_n_s8((int8_t)(to - upper.shift)));
    return vreinterpretq_s8_u8(vbslq_u8(vdupq_n_u8((uint8_t)(upper.mask << to)), moved, low));
}

INLINE int32x4_t dot_quad(int32x4_t dot, int8x16_t w, int8x16_t inputs, int lane) {
    return lane == 0 ? vdotq_laneq_s32(dot, w, inputs, 0) : lane == 1 ? vdotq_laneq_s32(dot, w, inputs, 1)
         : lane == 2 ? vdotq_laneq_s32(dot, w, inputs, 2) : vdotq_laneq_s32(dot, w, inputs, 3);
}

INLINE void dot_products(Format format, const uint8_t *quads, int part, const Activations *x, int groups, int rows,
                         vec out[][DOT_VECS]) {
    const int count = GROUP / 4 / parts_of(format);
    int32x4_t dots[QUANTIZED_ROWS][4];
    UNROLL for (int m = 0; m < rows; m++) UNROLL for (int i = 0; i < 4; i++)
        dots[m][i] = vdupq_n_s32(OFFSET_OF(format, x[m * groups], part));
    UNROLL for (int quad = part * count; quad < (part + 1) * count; quad++) {
        UNROLL for (int i = 0; i < 4; i++) {
            const int8x16_t w = unpack(format, quads + 16 * i, quad);
            UNROLL for (int m = 0; m < rows; m++)
                dots[m][i] = dot_quad(dots[m][i], w, vld1q_s8(x[m * groups].q + quad / 4 * 16), quad % 4);
        }
    }
    UNROLL for (int m = 0; m < rows; m++) UNROLL for (int i = 0; i < 4; i++) out[m][0].part[i] = vcvtq_f32_s32(dots[m][i]);
}

#include "kernels.h"

#if defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#pragma clang attribute pop
#endif
#endif
