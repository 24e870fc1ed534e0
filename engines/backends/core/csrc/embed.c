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

static int level_of(Format format, const uint8_t *levels, int lane, int input) {
    const int quad = input / 4, at = 4 * lane + input % 4;
    if (format == Q8) return (int8_t)levels[quad * 4 * PANEL + at];
    const int nibble = levels[quad / 2 * 4 * PANEL + at] >> quad % 2 * 4 & 15;
    if (format == Q4) return nibble - 8;
    if (format == Q4_K) return nibble;
    const int upper = levels[upper_start(format, quad) + at] >> upper_shift(format, quad) << 4 & upper_mask(format);
    return (upper | nibble) - (format == Q6_K ? 32 : 0);
}

static void quantized_group(Format format, const uint8_t *header, const uint8_t *block, int lane, float *out) {
    float scales[2], minimum = 0;  // a scale for each half of the group
    if (format < Q4_K) {
        scales[0] = scales[1] = load_f16(block, lane);
    } else {
        const float first = (int8_t)block[lane], second = (int8_t)block[PANEL + lane];
        scales[0] = scales[1] = load_f16(header, lane) * first;
        if (format == Q6_K) scales[1] = load_f16(header, lane) * second;
        else minimum = load_f16(header, PANEL + lane) * second;
    }
    for (int i = 0; i < GROUP; i++)
        out[i] = (float)level_of(format, block + SCALE_BYTES, lane, i) * scales[i / (GROUP / 2)] - minimum;
}

void core_embed(Format format, const uint8_t *weights, const int32_t *tokens, float *out, int rows, int inputs) {
    const int groups = ceil_div(inputs, GROUP);
    for (int row = 0; row < rows; row++, out += inputs) {
        const uint8_t *block = weights + tokens[row] / PANEL * panel_bytes(format, groups), *header = block;
        const int lane = tokens[row] % PANEL;
        for (int group = 0; group < groups; group++, block += block_bytes(format)) {
            float values[GROUP];
            if (group % SUPER_GROUPS == 0) {
                header = block;
                block += header_bytes(format);
            }
            if (format < Q8) dense_group(format, block, lane, values);
            else quantized_group(format, header, block, lane, values);
            memcpy(out + group * GROUP, values, min_int(GROUP, inputs - group * GROUP) * sizeof(float));
        }
    }
}
