// The gated delta net, and the sigmoid gate that its families put on other blocks. Part of kernels.h.
//
// A value head's state S is [key_dim][value_dim], and each token takes these steps:
//     delta = beta * (v - decay * S' k)      S = decay * S + k delta'      out = S' q
// The columns of S don't touch each other. So a strip of them stays in the L1 cache for a block of tokens, and
// one pass over it updates it, reads this token's output, and reads what the next token's key recalls.

enum {
    DELTA_BLOCK = 16,                    // tokens
    DELTA_VECS = TILE_VECS > 2 ? 2 : 1,  // a strip's width
};

// A block of tokens, as one value head sees them. The pairs are packed, so that they take little of the cache.
typedef struct {
    float queries_and_keys[DELTA_BLOCK * 2 * MAX_DELTA_DIM];  // [token]{query, key}
    float values[DELTA_BLOCK][MAX_DELTA_DIM];                 // the head's outputs replace them
    float decays[DELTA_BLOCK], betas[DELTA_BLOCK];
    int tokens;
} DeltaBlock;

INLINE vec v_one_plus_exp_of_minus(vec x) { return v_add(v_set(1), v_exp(v_sub(v_set(0), x))); }

static void sigmoid_gate(float *x, const float *gates, int width, int one_gate) {
    for (int i = 0; i < width; i += LANES) {
        const int n = width - i;
        const vec g = one_gate ? v_set(*gates) : v_load_some(gates + i, n);
        v_store_some(x + i, v_div(v_load_some(x + i, n), v_one_plus_exp_of_minus(g)), n);
    }
}

// out = silu(convolution) for one head's channels of one row, which then joins the head's tail.
INLINE void convolve(const DeltaNet *d, const float *row, float *tails, int first, int dim, float *out) {
    const size_t channels = delta_channels(d);
    float *tail = tails + (size_t)first * (CONV_TAPS - 1);  // [CONV_TAPS - 1][dim], oldest first
    for (int i = 0; i < dim; i += LANES) {
        const int n = dim - i;
        PREFETCH((uintptr_t)(row + first + i) + DELTA_BLOCK * delta_row_width(d) * sizeof *row);
        vec sum = v_set(0);
        UNROLL for (int tap = 0; tap < CONV_TAPS; tap++) {
            const vec x = v_load_some(tap < CONV_TAPS - 1 ? tail + tap * dim + i : row + first + i, n);
            sum = v_fma(x, v_load_some(d->taps + tap * channels + first + i, n), sum);
            if (tap) v_store_some(tail + (tap - 1) * dim + i, x, n);
        }
        v_store_some(out + i, v_div(sum, v_one_plus_exp_of_minus(sum)), n);
    }
}

INLINE void set_length(float *x, int dim, float length) {
    vec squares = v_set(0);
    for (int i = 0; i < dim; i += LANES) {
        const vec v = v_load_some(x + i, dim - i);
        squares = v_fma(v, v, squares);
    }
    const vec scale = v_set(length / sqrtf(v_sum(squares) + 1e-6f));
    for (int i = 0; i < dim; i += LANES) v_store_some(x + i, v_mul(v_load_some(x + i, dim - i), scale), dim - i);
}

// Takes `vecs` vectors of columns, from `column` on, through the block.
INLINE void run_strip(DeltaBlock *b, float *state, int key_dim, int column, int vecs) {
    const size_t apart = (size_t)key_dim * LANES;
    float *strip = state + (size_t)column * key_dim;
    vec recalled[DELTA_VECS], delta[DELTA_VECS], out[DELTA_VECS];
    UNROLL for (int v = 0; v < vecs; v++) recalled[v] = v_set(0);
    for (int i = 0; i < key_dim; i++) {
        const vec key = v_set(b->queries_and_keys[key_dim + i]);
        UNROLL for (int v = 0; v < vecs; v++) {
            const float *at = strip + v * apart + i * LANES;
            PREFETCH((uintptr_t)at + vecs * apart * sizeof *at);  // in decode, the next strip comes from memory
            recalled[v] = v_fma(v_load(at), key, recalled[v]);
        }
    }
    for (int token = 0; token < b->tokens; token++) {
        const float *query = b->queries_and_keys + 2 * token * key_dim, *key = query + key_dim;
        const float *next_key = token + 1 < b->tokens ? key + 2 * key_dim : key;
        float *values = b->values[token] + column;
        const vec decay = v_set(b->decays[token]);
        UNROLL for (int v = 0; v < vecs; v++) {
            const vec error = v_sub(v_load(values + v * LANES), v_mul(recalled[v], decay));
            delta[v] = v_mul(error, v_set(b->betas[token]));
            recalled[v] = out[v] = v_set(0);
        }
        for (int i = 0; i < key_dim; i++) {
            const vec q = v_set(query[i]), k = v_set(key[i]), next = v_set(next_key[i]);
            UNROLL for (int v = 0; v < vecs; v++) {
                float *at = strip + v * apart + i * LANES;
                const vec s = v_fma(delta[v], k, v_mul(v_load(at), decay));
                v_store(at, s);
                out[v] = v_fma(s, q, out[v]);
                recalled[v] = v_fma(s, next, recalled[v]);
            }
        }
        UNROLL for (int v = 0; v < vecs; v++) v_store(values + v * LANES, out[v]);
    }
}

// Rounding a double's result hides the last-bit differences between C libraries.
INLINE void set_strengths(const DeltaNet *d, DeltaBlock *b, size_t first_row, int head) {
    for (int token = 0; token < b->tokens; token++) {
        const float *logits = d->strengths + (first_row + token) * 2 * d->value_heads + head;
        const double step = (double)logits[d->value_heads] + d->decay[d->value_heads + head];
        const double exponent = d->decay[head] * (step > 30 ? step : log1p(exp(step)));
        b->decays[token] = exponent < -60 ? 0 : (float)exp(exponent);  // denormals are slow
        b->betas[token] = (float)(1 / (1 + exp(-(double)logits[0])));
    }
}

static void run_value_head(const DeltaNet *d, DeltaBlock *b, float *cell, size_t first_row, int head) {
    const int dim = d->value_dim, padded = ceil_div(dim, LANES) * LANES;
    const size_t width = delta_row_width(d);
    const float *rows = d->qkvz + first_row * width, *gates = rows + delta_channels(d) + head * dim;
    for (int token = 0; token < b->tokens; token++) {
        v_store(b->values[token] + padded - LANES, v_set(0));
        convolve(d, rows + token * width, delta_tails(d, cell), first_value(d, head), dim, b->values[token]);
        for (int i = 0; i < dim; i += LANES) PREFETCH(gates + token * width + i);
    }
    set_strengths(d, b, first_row, head);
    float *state = cell + head * delta_state_floats(d);
    int column = 0;
    for (; column + DELTA_VECS * LANES <= padded; column += DELTA_VECS * LANES)
        run_strip(b, state, d->key_dim, column, DELTA_VECS);
    if (column < padded) run_strip(b, state, d->key_dim, column, 1);
    for (int token = 0; token < b->tokens; token++) {
        float *out = d->out + ((first_row + token) * d->value_heads + head) * dim;
        rms_norm(b->values[token], d->norm, b->values[token], dim, d->epsilon);
        gate(gates + token * width, b->values[token], out, dim, 0);
    }
}

static void delta_rule(const DeltaNet *d, const Segment *segment, int key_head) {
    const int dim = d->key_dim, end = segment->first_row + segment->rows;
    float *cell = d->cells + segment->target * delta_cell_floats(d);
    DeltaBlock b;
    for (int first_row = segment->first_row; first_row < end; first_row += DELTA_BLOCK) {
        b.tokens = min_int(DELTA_BLOCK, end - first_row);
        for (int token = 0; token < b.tokens; token++) {
            const float *row = d->qkvz + (first_row + token) * delta_row_width(d);
            float *query = b.queries_and_keys + 2 * token * dim, *key = query + dim;
            convolve(d, row, delta_tails(d, cell), key_head * dim, dim, query);
            convolve(d, row, delta_tails(d, cell), (d->key_heads + key_head) * dim, dim, key);
            set_length(query, dim, 1 / sqrtf((float)dim));
            set_length(key, dim, 1);
        }
        for (int member = 0; member < d->value_heads / d->key_heads; member++)
            run_value_head(d, &b, cell, first_row, value_head(d, key_head, member));
    }
}
