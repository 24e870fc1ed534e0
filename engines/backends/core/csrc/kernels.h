// The kernels, written once. An isa_*.c includes this after it has defined:
//   vec and its v_* operations    LANES floats; v_sum adds lanes 8 apart, then 4, 2 and 1
//   dot_products    exact sums over one part of a group, for DOT_VECS vectors of outputs by a few rows
//   SIGNED_BIAS     what its unpacking adds to a signed level
//   QUANTIZED_ROWS, DENSE_ROWS, TILE_QUERIES, TILE_VECS    tile shapes that fit its registers
//   ISA and ISA_NAME
#include <math.h>
#include <string.h>

// `count` floats, and zeros in any lanes after them.
INLINE vec v_load_some(const float *from, int count) {
    if (count >= LANES) return v_load(from);
    float lanes[LANES] = {0};
    if (count > 0) memcpy(lanes, from, count * sizeof(float));
    return v_load(lanes);
}

INLINE void v_store_some(float *to, vec v, int count) {
    float lanes[LANES];
    v_store(count >= LANES ? to : lanes, v);
    if (count > 0 && count < LANES) memcpy(to, lanes, count * sizeof(float));
}

INLINE vec v_clamp(vec v, float low, float high) { return v_min(v_max(v, v_set(low)), v_set(high)); }
INLINE vec v_abs(vec v) { return v_max(v, v_sub(v_set(0), v)); }

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its Taylor series. Holding x within 60 loses
// nothing that softmax or SiLU can show, and keeps slow denormals out of the products that follow.
INLINE vec v_exp(vec x) {
    x = v_clamp(x, -60, 60);
    const vec n = v_round(v_mul(x, v_set(1.44269504f)));
    const vec r = v_fma(n, v_set(2.12194440e-4f), v_fma(n, v_set(-0.693359375f), x));
    const float terms[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    vec series = v_set(1 / 5040.0f);
    UNROLL for (int i = 0; i < 7; i++) series = v_fma(series, r, v_set(terms[i]));
    return v_mul(series, v_pow2(n));
}

INLINE vec v_soft_cap(vec x, float cap) {
    const vec grown = v_exp(v_mul(x, v_set(2 / cap)));
    return v_mul(v_div(v_sub(grown, v_set(1)), v_add(grown, v_set(1))), v_set(cap));
}

#include "attention.h"
#include "elementwise.h"
#include "linear.h"
#include "quantize.h"
#include "strips.h"
// It calls elementwise.h.
#include "delta_rule.h"

const Isa ISA = {
    ISA_NAME, quantize_row, multiply, rms_norm, gate, soft_cap, softmax, add_scaled, rope, store_kv, attend,
    quantize_block, add_strips, delta_rule, sigmoid_gate,
};
