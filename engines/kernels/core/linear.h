// Matrix multiplication. Part of kernels.h.
//
// A lane holds one output, and sums its inputs from first to last, so there is no horizontal sum.
// A tile is one panel by a few rows of the batch.

enum { MAX_TILE_ROWS = 8, STREAM_AHEAD = 4096 };

static void quantize_row(const Linear *l, int row) {
    const int groups = ceil_div(l->inputs, GROUP), bias = l->format == Q4 ? 8 : Q8_BIAS;
    const float *x = l->x + (size_t)row * l->inputs;
    Activations *out = l->quantized + (size_t)row * groups;
    for (int at = 0; at < l->inputs; at += GROUP, out++) {
        const int left = l->inputs - at;
        vec low = v_load_some(x + at, left), high = left > LANES ? v_load_some(x + at + LANES, left - LANES) : v_set(0);
        const float largest = v_largest(v_max(v_abs(low), v_abs(high)));
        const vec inverse = v_set(largest > 1e-30f ? 127 / largest : 0);
        low = v_round(v_mul(low, inverse));
        high = v_round(v_mul(high, inverse));
        v_store_i8(out->q, low);
        v_store_i8(out->q + LANES, high);
        const float sum = v_sum(v_add(low, high));
        // Integers can't hold a NaN, so the scale carries it on.
        out->scale = sum == sum ? largest / 127 : sum;
        out->offset = sum == sum ? -bias * (int32_t)sum : 0;
    }
}

INLINE void dense_tile(Format format, const uint8_t *w, const float *x, int inputs, int rows,
                       float out[][PANEL], Ahead *ahead) {
    vec sums[MAX_TILE_ROWS][2];
    UNROLL for (int m = 0; m < rows; m++) sums[m][0] = sums[m][1] = v_set(0);
    for (size_t k = 0; k < (size_t)inputs; k++) {
        if (k % GROUP == 0) fetch_ahead(ahead);
        UNROLL for (int half = 0; half < 2; half++) {
            const size_t at = k * PANEL + half * LANES;
            const vec weights = format == F32 ? v_load((const float *)w + at) : v_load_bf16((const uint16_t *)w + at);
            UNROLL for (int m = 0; m < rows; m++)
                sums[m][half] = v_fma(weights, v_set(x[(size_t)m * inputs + k]), sums[m][half]);
        }
    }
    UNROLL for (int m = 0; m < rows; m++) {
        v_store(out[m], sums[m][0]);
        v_store(out[m] + LANES, sums[m][1]);
    }
}

// `format` and `rows` are constants in each copy of this, which keeps the sums in registers.
INLINE void tile(Format format, int rows, const Linear *l, const uint8_t *panel, size_t row,
                 float out[][PANEL], Ahead *shared) {
    const int groups = ceil_div(l->inputs, GROUP);
    Ahead ahead = *shared;
    if (format == F32 || format == BF16) {
        if (rows <= DENSE_ROWS) dense_tile(format, panel, l->x + row * l->inputs, l->inputs, rows, out, &ahead);
    } else if (rows <= QUANTIZED_ROWS) {
        quantized_tile(format, panel, l->quantized + row * groups, groups, rows, out, &ahead);
    }
    *shared = ahead;
}

typedef void (*Tile)(const Linear *l, const uint8_t *panel, size_t row, float out[][PANEL], Ahead *ahead);

#define EACH_TILE(DO, format) \
    DO(format, 1) DO(format, 2) DO(format, 3) DO(format, 4) DO(format, 5) DO(format, 6) DO(format, 7) DO(format, 8)
#define DEFINE_TILE(format, rows) \
    static void tile_##format##_##rows(const Linear *l, const uint8_t *panel, size_t row, float out[][PANEL], \
                                       Ahead *ahead) { tile(format, rows, l, panel, row, out, ahead); }
#define LIST_TILE(format, rows) tile_##format##_##rows,

EACH_TILE(DEFINE_TILE, F32) EACH_TILE(DEFINE_TILE, BF16) EACH_TILE(DEFINE_TILE, Q8) EACH_TILE(DEFINE_TILE, Q4)

static const Tile tiles[][MAX_TILE_ROWS] = {
    {EACH_TILE(LIST_TILE, F32)}, {EACH_TILE(LIST_TILE, BF16)}, {EACH_TILE(LIST_TILE, Q8)}, {EACH_TILE(LIST_TILE, Q4)},
};

INLINE void write_row(const Linear *l, const float *sums, size_t row, int first_output) {
    const int count = min_int(PANEL, l->outputs - first_output);
    for (int i = 0; i < count; i += LANES) {
        const size_t at = row * l->outputs + first_output + i;
        const vec sum = v_load(sums + i);
        v_store_some(l->out + at, l->add ? v_add(sum, v_load_some(l->add + at, count - i)) : sum, count - i);
    }
}

static void multiply(const Linear *l, int first_panel, int end_panel) {
    const size_t block = block_bytes(l->format), panel_bytes = block * ceil_div(l->inputs, GROUP);
    const int passes = ceil_div(l->rows, l->format == F32 || l->format == BF16 ? DENSE_ROWS : QUANTIZED_ROWS);
    for (int p = first_panel; p < end_panel; p++) {
        const uint8_t *panel = l->weights + p * panel_bytes;
        // One pass streams the weights. Several share out the fetching of the next panel, so that
        // memory is read evenly behind the arithmetic.
        Ahead ahead = {(uintptr_t)panel + (passes == 1 ? STREAM_AHEAD : panel_bytes),
                       ceil_div((int)block / CACHE_LINE, passes)};
        for (int row = 0, left = passes; left > 0; left--) {
            const int rows = ceil_div(l->rows - row, left);
            float sums[MAX_TILE_ROWS][PANEL];
            if (ahead.next >= (uintptr_t)panel + 2 * panel_bytes && passes > 1) ahead.lines = 0;
            tiles[l->format][rows - 1](l, panel, row, sums, &ahead);
            for (int m = 0; m < rows; m++) write_row(l, sums[m], row++, p * PANEL);
        }
    }
}
