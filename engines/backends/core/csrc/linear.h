// Matrix multiplication. Part of kernels.h.
//
// A lane holds one output, and sums its inputs from first to last, so there is no horizontal sum.
// A tile is one panel by a few rows of the batch.

enum { MAX_TILE_ROWS = 8, STREAM_AHEAD = 4096, STREAMED_ROWS = 2, GRID_ROWS = 64 };

static void quantize_row(const Linear *l, int row) {
    const int groups = ceil_div(l->inputs, GROUP);
    const Format format = computed_as(l->format);
    // Halving an input's scale is exact, and costs less than halving each output's.
    const float halving = 1.0f / (1 << LAYOUTS[l->format].halvings);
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
        out->scale = sum == sum ? largest / 127 * halving : sum;
        const float second = parts_of(format) == 2 ? v_sum(high) : 0, sums[2] = {sum - second, second};
        for (int part = 0; part < 2; part++) {
            if (LAYOUTS[format].minimums) out->totals[part] = out->scale * sums[part];
            else out->offsets[part] = sum == sum ? -BIAS_OF(format) * (int32_t)sums[part] : 0;
        }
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

// LANES outputs' scales for one part of a group or, with `minimums`, what that part subtracts.
INLINE vec scales_of(Format format, const uint8_t *header, const uint8_t *block, int first, int part, int minimums) {
    const ScaleKind kind = LAYOUTS[format].scales;
    if (kind == F16_SCALES) return v_load_f16((const uint16_t *)block + minimums * PANEL + first);
    if (kind == EXPONENT_SCALES) return v_load_exponents(block + first);
    const vec common = v_load_f16((const uint16_t *)header + minimums * PANEL + first);
    if (kind == NIBBLE_SCALES) return v_mul(common, v_load_nibbles(block + part * PANEL + first, minimums));
    return v_mul(common, v_load_i8((const int8_t *)block + (part + minimums) * PANEL + first));
}

// Where the products of a whole panel fit the registers, its sums stay there too. Elsewhere they are
// in memory, and the loop over halves stays a loop: unrolled, gcc holds broadcast inputs on the stack.
INLINE void add_product(vec *held, float *stored, vec a, vec b) {
    if (DOT_VECS == 2) *held = v_fma(a, b, *held);
    else v_store(stored, v_fma(a, b, v_load(stored)));
}

// Reads a byte of each cache line from `from` to `to`, and returns where to go on. A tile takes a block's
// scales, low bits and upper bits out of order, and a CPU's prefetcher follows only loads that ascend.
INLINE size_t read_in_order(const uint8_t *panel, size_t from, size_t to) {
    KEEP_LOOP for (; from < to; from += CACHE_LINE) (void)((const volatile uint8_t *)panel)[from];
    return from;
}

// A panel's sums start at zero. EXPANDED is only one super-group of a panel, and adds to those in `out`.
INLINE void quantized_tile(Format format, const uint8_t *block, const Activations *x, int groups, int rows,
                           float out[][PANEL], Ahead *ahead) {
    const uint8_t *const panel = block, *header = block;
    size_t read = 0;
    vec held[QUANTIZED_ROWS][DOT_VECS];
    UNROLL for (int m = 0; m < rows; m++) UNROLL for (int v = 0; v < DOT_VECS; v++)
        held[m][v] = format == EXPANDED ? v_load(out[m] + v * LANES) : v_set(0);
    if (DOT_VECS == 1 && format != EXPANDED) memset(out, 0, rows * sizeof *out);
    for (int g = 0; g < (format == EXPANDED ? SUPER_GROUPS : groups); g++, x++, block += block_bytes(format)) {
        if (has_header(format) && g % SUPER_GROUPS == 0) header = block, block += header_bytes(format);
        if (rows <= STREAMED_ROWS && ahead->in_order)
            read = read_in_order(panel, read, block - panel + block_bytes(format));
        fetch_ahead(ahead);
        KEEP_LOOP for (int half = 0; half < 2; half += DOT_VECS) UNROLL for (int part = 0; part < parts_of(format); part++) {
            vec dots[QUANTIZED_ROWS][DOT_VECS];
            dot_products(format, block + scale_bytes(format) + 4 * half * LANES, part, x, groups, rows, dots);
            UNROLL for (int v = 0; v < DOT_VECS; v++) {
                const int first = (half + v) * LANES;
                const vec scales = scales_of(format, header, block, first, part, 0);
                UNROLL for (int m = 0; m < rows; m++)
                    add_product(&held[m][v], out[m] + first, dots[m][v], v_mul(scales, v_set(x[m * groups].scale)));
                if (!LAYOUTS[format].minimums) continue;
                const vec floors = v_sub(v_set(0), scales_of(format, header, block, first, part, 1));
                UNROLL for (int m = 0; m < rows; m++)
                    add_product(&held[m][v], out[m] + first, floors, v_set(x[m * groups].totals[part]));
            }
        }
    }
    if (DOT_VECS == 2)
        UNROLL for (int m = 0; m < rows; m++) UNROLL for (int v = 0; v < DOT_VECS; v++) v_store(out[m] + v * LANES, held[m][v]);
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

#define EACH_FORMAT(DO) \
    DO(F32) DO(BF16) DO(Q8) DO(Q4) DO(Q4_1) DO(Q5_0) DO(Q5_1) DO(Q2_K) DO(Q3_K) DO(Q4_K) DO(Q5_K) DO(Q6_K) \
    DO(IQ4_NL) DO(IQ4_XS) DO(MXFP4) DO(EXPANDED)
#define DEFINE_TILES(format) EACH_TILE(DEFINE_TILE, format)
#define LIST_TILES(format) [format] = {EACH_TILE(LIST_TILE, format)},

EACH_FORMAT(DEFINE_TILES)

static const Tile tiles[][MAX_TILE_ROWS] = {EACH_FORMAT(LIST_TILES)};

INLINE void write_row(const Linear *l, const float *sums, size_t row, int first_output) {
    const int count = min_int(PANEL, l->outputs - first_output);
    for (int i = 0; i < count; i += LANES) {
        const size_t at = row * l->outputs + first_output + i;
        const vec sum = v_load(sums + i);
        v_store_some(l->out + at, l->add ? v_add(sum, v_load_some(l->add + at, count - i)) : sum, count - i);
    }
}

// A prompt's outputs outgrow the cache, and a panel's share of them is too scattered for a CPU to foresee.
INLINE void fetch_row(const Linear *l, size_t row, int first_output) {
    const size_t at = (row * l->outputs + first_output) * sizeof(float);
    UNROLL for (size_t line = 0; line <= PANEL * sizeof(float); line += CACHE_LINE) {
        PREFETCH((uintptr_t)l->out + at + line);
        if (l->add) PREFETCH((uintptr_t)l->add + at + line);
    }
}

// A panel of a grid format by up to GRID_ROWS rows. Each super-group is expanded once for all of them.
static void multiply_grid(const Linear *l, int panel, int first_row) {
    const int groups = l->inputs / GROUP, rows = min_int(GRID_ROWS, l->rows - first_row);
    const int step = (int)panel_bytes(l->format, SUPER_GROUPS);
    const uint8_t *stored = l->weights + panel * panel_bytes(l->format, groups);
    _Alignas(CACHE_LINE) uint8_t expanded[EXPANDED_BYTES];
    _Alignas(CACHE_LINE) float sums[GRID_ROWS][PANEL];
    memset(sums, 0, rows * sizeof *sums);
    Linear rest = *l;  // its activations start at the super-group
    for (int g = 0; g < groups; g += SUPER_GROUPS, stored += step, rest.quantized += SUPER_GROUPS) {
        Ahead ahead = {(uintptr_t)stored + step, step / SUPER_GROUPS, step / SUPER_GROUPS};
        expand_grid(l->format, stored, 0, PANEL, expanded);
        for (int m = 0; m < rows; m += QUANTIZED_ROWS) {
            tiles[EXPANDED][min_int(QUANTIZED_ROWS, rows - m) - 1](&rest, expanded, first_row + m, sums + m, &ahead);
            ahead.wanted = 0;  // the first tile has asked for all of the next super-group
        }
    }
    for (int m = 0; m < rows; m++) write_row(l, sums[m], first_row + m, panel * PANEL);
}

static void multiply(const Linear *l, int first_panel, int end_panel) {
    if (is_grid(l->format)) {
        for (int p = first_panel; p < end_panel; p++)
            for (int row = 0; row < l->rows; row += GRID_ROWS) multiply_grid(l, p, row);
        return;
    }
    const int groups = ceil_div(l->inputs, GROUP);
    const size_t bytes = panel_bytes(l->format, groups);
    const int passes = ceil_div(l->rows, l->format == F32 || l->format == BF16 ? DENSE_ROWS : QUANTIZED_ROWS);
    const int step = ceil_div((int)(bytes / groups), passes);
    // With more rows the arithmetic is too slow to keep the CPU's own prefetcher ahead.
    const int unaided = streams_unaided && l->rows <= STREAMED_ROWS;
    for (int p = first_panel; p < end_panel; p++) {
        const uint8_t *panel = l->weights + p * bytes;
        // One pass streams the weights. Several share out the fetching of the next panel, so that
        // memory is read evenly behind the arithmetic.
        Ahead ahead = {(uintptr_t)panel + (passes == 1 ? STREAM_AHEAD : bytes), step, unaided ? CACHE_LINE : step, unaided};
        for (int row = 0, left = passes; left > 0; left--) {
            const int rows = ceil_div(l->rows - row, left);
            _Alignas(CACHE_LINE) float sums[MAX_TILE_ROWS][PANEL];
            for (int m = 0; passes > 1 && m < rows; m++) fetch_row(l, row + m, p * PANEL);
            tiles[l->format][rows - 1](l, panel, row, sums, &ahead);
            for (int m = 0; m < rows; m++) write_row(l, sums[m], row++, p * PANEL);
        }
    }
}
