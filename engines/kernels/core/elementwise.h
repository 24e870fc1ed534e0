// Norm, activation and RoPE, one row at a time. Part of kernels.h.

static void rms_norm(const float *x, const float *weight, float *out, int width, float epsilon) {
    vec squares = v_set(0);
    for (int i = 0; i < width; i += LANES) {
        const vec v = v_load_some(x + i, width - i);
        squares = v_fma(v, v, squares);
    }
    const vec scale = v_set(1 / sqrtf(v_sum(squares) / (float)width + epsilon));
    for (int i = 0; i < width; i += LANES) {
        const vec normed = v_mul(v_load_some(x + i, width - i), scale);
        v_store_some(out + i, v_mul(normed, v_load_some(weight + i, width - i)), width - i);
    }
}

static void swiglu(const float *gate, const float *up, float *out, int width) {
    for (int i = 0; i < width; i += LANES) {
        const vec g = v_load_some(gate + i, width - i);
        const vec silu = v_div(g, v_add(v_set(1), v_exp(v_sub(v_set(0), g))));
        v_store_some(out + i, v_mul(silu, v_load_some(up + i, width - i)), width - i);
    }
}

static void rope(float *x, const float *rotation, int heads, int head_dim) {
    const int pairs = head_dim / 2;
    for (int head = 0; head < heads; head++, x += head_dim) {
        for (int i = 0; i < pairs; i += LANES) {
            const int n = pairs - i;
            const vec cosine = v_load_some(rotation + i, n), sine = v_load_some(rotation + pairs + i, n);
            const vec a = v_load_some(x + i, n), b = v_load_some(x + pairs + i, n);
            v_store_some(x + i, v_sub(v_mul(a, cosine), v_mul(b, sine)), n);
            v_store_some(x + pairs + i, v_add(v_mul(b, cosine), v_mul(a, sine)), n);
        }
    }
}
