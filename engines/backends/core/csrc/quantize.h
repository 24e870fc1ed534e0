// Quantizes weights, with a row in each lane. Part of kernels.h.
//
// engines/backends/quantize.py gives the same bytes, so the two change together. That is why
// nothing here is fused: torch rounds every product.

// A Q4 scale maps the group's extreme weight to one of these, whichever loses least.
static const float Q4_TARGETS[] = {-8, -7, -7.5f, -8.5f, -9};

INLINE vec levels(vec weights, vec inverse, float low, float high) {
    return v_clamp(v_round(v_mul(weights, inverse)), low, high);
}

static void invert(const float *scales, float *inverses) {
    for (int r = 0; r < LANES; r++) inverses[r] = fabsf(scales[r]) > 1e-30f ? 1 / scales[r] : 0;
}

static void fit_q4_scales(float columns[GROUP][LANES], const float *extremes, float *scales) {
    float best[LANES] = {0}, inverses[LANES], products[LANES], squares[LANES];
    invert(extremes, inverses);
    for (size_t t = 0; t < sizeof Q4_TARGETS / sizeof *Q4_TARGETS; t++) {
        const vec inverse = v_mul(v_load(inverses), v_set(Q4_TARGETS[t]));
        vec product = v_set(0), square = v_set(0);
        for (int k = 0; k < GROUP; k++) {
            const vec w = v_load(columns[k]), q = levels(w, inverse, -8, 7), weighted = v_mul(v_mul(w, w), q);
            product = v_add(product, v_mul(weighted, w));
            square = v_add(square, v_mul(weighted, q));
        }
        v_store(products, product);
        v_store(squares, v_max(square, v_set(1e-30f)));
        for (int r = 0; r < LANES; r++) {
            // The least-squares scale for these levels, and how much of the error it takes away.
            const float scale = products[r] / squares[r], gain = scale * products[r];
            scales[r] = gain > best[r] ? scale : scales[r];
            best[r] = gain > best[r] ? gain : best[r];
        }
    }
}

static void quantize_block(Format format, const float *weights, size_t stride, uint8_t *block) {
    for (int first = 0; first < PANEL; first += LANES) {
        float columns[GROUP][LANES], lows[LANES], highs[LANES], extremes[LANES], scales[LANES] = {0}, inverses[LANES];
        for (int r = 0; r < LANES; r++)
            for (int k = 0; k < GROUP; k++) columns[k][r] = weights[(first + r) * stride + k];
        vec low = v_set(0), high = v_set(0);
        for (int k = 0; k < GROUP; k++) {
            low = v_min(low, v_load(columns[k]));
            high = v_max(high, v_load(columns[k]));
        }
        v_store(lows, low);
        v_store(highs, high);
        for (int r = 0; r < LANES; r++) extremes[r] = highs[r] >= -lows[r] ? highs[r] : lows[r];
        if (format == Q4) fit_q4_scales(columns, extremes, scales);
        else for (int r = 0; r < LANES; r++) scales[r] = fabsf(extremes[r]) / 127;

        uint16_t *stored = (uint16_t *)block + first;
        v_store_f16(stored, v_load(scales));
        v_store(scales, v_load_f16(stored));
        invert(scales, inverses);

        int8_t q[GROUP][LANES];
        for (int k = 0; k < GROUP; k++)
            v_store_i8(q[k], format == Q4 ? levels(v_load(columns[k]), v_load(inverses), -8, 7)
                                          : levels(v_load(columns[k]), v_load(inverses), -127, 127));
        uint8_t (*quads)[PANEL][4] = (uint8_t (*)[PANEL][4])(block + PANEL * sizeof *stored);
        for (int j = 0; j < (format == Q4 ? 4 : 8); j++)
            for (int r = 0; r < LANES; r++)
                for (int b = 0; b < 4; b++)
                    quads[j][first + r][b] = (uint8_t)(
                        format == Q4 ? (q[8 * j + b][r] + 8) | (q[8 * j + 4 + b][r] + 8) << 4 : q[4 * j + b][r]);
    }
}
