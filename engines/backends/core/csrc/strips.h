// Multiplies by the thin matrices of a low-rank update. Part of kernels.h.
//
// A lane holds one output. It sums its even and its odd inputs apart, since a single chain of
// multiply-adds would be slower than memory.

INLINE vec strip_weights(Format format, const uint8_t *strip, size_t input) {
    return format == F32 ? v_load((const float *)strip + input * LANES)
                         : v_load_bf16((const uint16_t *)strip + input * LANES);
}

INLINE void strip_tile(Format format, int rows, const Strips *s, int row, int first, int end) {
    const int inputs = s->inputs;
    const float *x[STRIP_ROWS];
    float *out[STRIP_ROWS];
    UNROLL for (int m = 0; m < rows; m++) {
        x[m] = s->x + (size_t)(s->x_rows ? s->x_rows[row + m] : row + m) * s->x_width;
        out[m] = s->out + (size_t)(s->out_rows ? s->out_rows[row + m] : row + m) * s->out_width;
    }
    for (int at = first; at < end; at++) {
        const uint8_t *strip = s->weights + at * strip_bytes(format, inputs);
        vec even[STRIP_ROWS], odd[STRIP_ROWS];
        UNROLL for (int m = 0; m < rows; m++) even[m] = odd[m] = v_set(0);
        Ahead ahead = {(uintptr_t)strip + STREAM_AHEAD, (int)strip_bytes(format, 2), (int)strip_bytes(format, 2)};
        int k = 0;
        for (; k + 1 < inputs; k += 2) {
            fetch_ahead(&ahead);
            const vec w0 = strip_weights(format, strip, k), w1 = strip_weights(format, strip, k + 1);
            UNROLL for (int m = 0; m < rows; m++) {
                even[m] = v_fma(w0, v_set(x[m][k]), even[m]);
                odd[m] = v_fma(w1, v_set(x[m][k + 1]), odd[m]);
            }
        }
        if (k < inputs)
            UNROLL for (int m = 0; m < rows; m++) even[m] = v_fma(strip_weights(format, strip, k), v_set(x[m][k]), even[m]);
        const int count = s->outputs - at * LANES;
        UNROLL for (int m = 0; m < rows; m++) {
            float *to = out[m] + at * LANES;
            v_store_some(to, v_add(v_load_some(to, count), v_add(even[m], odd[m])), count);
        }
    }
}

INLINE void strip_rows(Format format, const Strips *s, int row, int end_row, int first, int end) {
    enum { MOST = (int)DENSE_ROWS < (int)STRIP_ROWS ? (int)DENSE_ROWS : (int)STRIP_ROWS };
    for (; end_row - row >= MOST; row += MOST) strip_tile(format, MOST, s, row, first, end);
    for (; end_row - row >= 2; row += 2) strip_tile(format, 2, s, row, first, end);
    if (row < end_row) strip_tile(format, 1, s, row, first, end);
}

static void add_strips(const Strips *s, int first_row, int end_row, int first, int end) {
    if (s->format == F32) strip_rows(F32, s, first_row, end_row, first, end);
    else strip_rows(BF16, s, first_row, end_row, first, end);
}
