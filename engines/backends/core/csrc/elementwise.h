// The operations on one row at a time. Part of kernels.h.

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

// SiLU is g * sigmoid(g), and tanh's GELU is g * sigmoid of a cubic in g.
static void gate(const float *gates, const float *up, float *out, int width, int gelu) {
    for (int i = 0; i < width; i += LANES) {
        const vec g = v_load_some(gates + i, width - i);
        const vec slope = gelu ? v_fma(v_mul(g, g), v_set(-0.0713548163f), v_set(-1.59576912f)) : v_set(-1);
        const vec active = v_div(g, v_add(v_set(1), v_exp(v_mul(g, slope))));
        v_store_some(out + i, v_mul(active, v_load_some(up + i, width - i)), width - i);
    }
}

static void soft_cap(float *x, int width, float cap) {
    for (int i = 0; i < width; i += LANES) {
        const vec v = v_load_some(x + i, width - i);
        v_store_some(x + i, v_add(v_soft_cap(v, cap), v_sub(v, v)), width - i);  // a NaN stays one
    }
}

static void softmax(float *x, int width) {
    float largest = x[0], total = 0;
    for (int i = 1; i < width; i++) largest = x[i] > largest ? x[i] : largest;
    for (int i = 0; i < width; i += LANES)
        v_store_some(x + i, v_exp(v_sub(v_load_some(x + i, width - i), v_set(largest))), width - i);
    for (int i = 0; i < width; i++) total += x[i];
    for (int i = 0; i < width; i++) x[i] /= total;
}

static void add_scaled(const float *x, float scale, float *out, int width) {
    for (int i = 0; i < width; i += LANES) {
        const int n = width - i;
        v_store_some(out + i, v_fma(v_load_some(x + i, n), v_set(scale), v_load_some(out + i, n)), n);
    }
}

static void rope(float *x, const float *rotation, int heads, int head_dim, int pairs) {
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
