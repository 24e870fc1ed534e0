// Reads rows out of a matrix's blocks. It is the twin of `Matrix.rows`, and gives the same bits.
#include <math.h>
#include <string.h>

#include "isa.h"

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t load_16(const uint8_t *values, int index) { return values[2 * index] | values[2 * index + 1] << 8; }

static float load_f16(const uint8_t *values, int index) {
    const uint32_t bits = load_16(values, index), exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 0    ? (float)fraction / (1 << 24)
                       : exponent == 31 ? (fraction ? NAN : INFINITY)
                                        : from_bits((exponent + 127 - 15) << 23 | fraction << 13);
    return bits >> 15 ? -size : size;
}

static void dense_group(Format format, const uint8_t *block, int lane, float *out) {
    for (int i = 0; i < GROUP; i++) {
        if (format == F32) memcpy(&out[i], block + (i * PANEL + lane) * sizeof(float), sizeof(float));
        else out[i] = from_bits(load_16(block, i * PANEL + lane) << 16);
    }
}

// An output's scale for one part of a group or, with `minimum`, what that part subtracts.
static float scale_of(Format format, const uint8_t *header, const uint8_t *block, int lane, int part, int minimum) {
    const ScaleKind kind = LAYOUTS[format].scales;
    if (kind == F16_SCALES) return load_f16(block, minimum * PANEL + lane);
    if (kind == EXPONENT_SCALES) return ldexpf(1, block[lane] - 127);
    const float common = load_f16(header, minimum * PANEL + lane);
    if (kind == NIBBLE_SCALES) return common * (block[part * PANEL + lane] >> 4 * minimum & 15);
    return common * (int8_t)block[(part + minimum) * PANEL + lane];
}

static void quantized_group(Format stored, const uint8_t *header, const uint8_t *block, int lane, float *out) {
    const Format format = computed_as(stored);
    const uint8_t *levels = block + scale_bytes(format) + 4 * lane;
    const int width = GROUP / parts_of(format);
    for (int part = 0; part < parts_of(format); part++) {
        const float scale = scale_of(format, header, block, lane, part, 0) / (1 << LAYOUTS[stored].halvings);
        const float minimum = LAYOUTS[format].minimums ? scale_of(format, header, block, lane, part, 1) : 0;
        for (int i = part * width; i < (part + 1) * width; i++)
            out[i] = (float)(unpack_level(format, levels + i % 4, i / 4) - LAYOUTS[format].bias) * scale - minimum;
    }
}

void core_embed(Format format, const uint8_t *weights, const int32_t *tokens, float *out, int rows, int inputs) {
    const int groups = ceil_div(inputs, GROUP);
    const Format computed = computed_as(format);
    uint8_t expanded[EXPANDED_BYTES];
    for (int row = 0; row < rows; row++, out += inputs) {
        const uint8_t *panel = weights + tokens[row] / PANEL * panel_bytes(format, groups), *header = panel;
        const int lane = tokens[row] % PANEL;
        for (int group = 0; group < groups; group++) {
            if (group % SUPER_GROUPS == 0) {
                const uint8_t *stored = panel + panel_bytes(format, group);
                if (is_grid(format)) expand_grid(format, stored, lane, lane + 1, expanded);
                header = is_grid(format) ? expanded : stored;
            }
            const uint8_t *block = header + header_bytes(computed) + group % SUPER_GROUPS * block_bytes(computed);
            float values[GROUP];
            if (format < Q8) dense_group(format, block, lane, values);
            else quantized_group(format, header, block, lane, values);
            memcpy(out + group * GROUP, values, min_int(GROUP, inputs - group * GROUP) * sizeof(float));
        }
    }
}
