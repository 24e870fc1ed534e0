// Holds the tables, and expands the grid formats, IQ1 to IQ3.
//
// Those keep GGUF's own blocks. An index picks eight levels from a grid (four in IQ3), and further bits give
// their signs or, in IQ1, move them by an eighth. Eight levels travel here as the bytes of one integer.
#include <string.h>

#include "isa.h"

int8_t level_tables[EXPANDED - IQ4_NL][MAX_TABLE_BYTES];

// For eight sign bits, 0xff in each negative level's byte. The second takes seven: their parity is the eighth.
static uint64_t sign_masks[256], parity_sign_masks[128];

static const uint64_t EACH_BYTE = 0x0101010101010101;

void core_set_table(Format format, const int8_t *table, size_t bytes) {
    memcpy(level_tables[format - IQ4_NL], table, bytes);
    for (int signs = 0; signs < 256; signs++) {
        uint64_t mask = 0;
        int odd = 0;
        for (int bit = 0; bit < 8; bit++) {
            if (!(signs >> bit & 1)) continue;
            mask |= (uint64_t)0xff << 8 * bit;
            odd = !odd;
        }
        sign_masks[signs] = mask;
        if (!odd) parity_sign_masks[signs & 127] = mask;
    }
}

INLINE uint64_t load_bytes(const void *from, int count) {
    uint64_t value = 0;
    memcpy(&value, from, count);
    return value;
}

INLINE uint64_t eight_levels(Format format, size_t index) { return load_bytes(table_of(format) + 8 * index, 8); }

INLINE uint64_t four_and_four_levels(Format format, size_t first, size_t second) {
    return load_bytes(table_of(format) + 4 * first, 4) | load_bytes(table_of(format) + 4 * second, 4) << 32;
}

// These two add EXPANDED's bias, so no byte borrows from the next.
INLINE uint64_t with_signs(uint64_t sizes, uint64_t negative) {
    return LAYOUTS[EXPANDED].bias * EACH_BYTE + sizes - 2 * (sizes & negative);
}

// Levels of -1, 0 and 1 become eighths, and all move up or down by one.
INLINE uint64_t with_shift(uint64_t levels, int down) {
    const uint64_t unsigned_eighths = (levels << 3 & 0xf8 * EACH_BYTE) ^ 0x80 * EACH_BYTE;
    return unsigned_eighths - (0x80 - LAYOUTS[EXPANDED].bias - 1 + 2 * down) * EACH_BYTE;
}

// The `i`th eight levels of a group. The offsets are those of the fields in GGUF's block.
INLINE uint64_t levels_at(Format format, const uint8_t *block, int group, int i) {
    const int at = 4 * group + i;
    switch (format) {
    case IQ1_S: {
        const uint64_t upper = load_bytes(block + 34 + 2 * group, 2);
        return with_shift(eight_levels(format, block[2 + at] | (upper >> 3 * i & 7) << 8), (int)(upper >> 15));
    }
    case IQ1_M: {
        const int upper = block[32 + 2 * group + i / 2] >> i % 2 * 4;
        return with_shift(eight_levels(format, block[at] | (upper & 7) << 8), upper >> 3 & 1);
    }
    case IQ2_XXS: {
        const uint64_t signs = load_bytes(block + 6 + 8 * group, 4) >> 7 * i & 127;
        return with_signs(eight_levels(format, block[2 + 8 * group + i]), parity_sign_masks[signs]);
    }
    case IQ2_XS: {
        const uint64_t both = load_bytes(block + 2 + 2 * at, 2);
        return with_signs(eight_levels(format, both & 511), parity_sign_masks[both >> 9]);
    }
    case IQ2_S: {
        const int upper = block[66 + group] >> 2 * i & 3;
        return with_signs(eight_levels(format, block[2 + at] | upper << 8), sign_masks[block[34 + at]]);
    }
    case IQ3_XXS: {
        const uint64_t signs = load_bytes(block + 66 + 4 * group, 4) >> 7 * i & 127;
        return with_signs(four_and_four_levels(format, block[2 + 2 * at], block[3 + 2 * at]), parity_sign_masks[signs]);
    }
    default: {
        const int upper = block[66 + group] >> 2 * i;
        const int first = block[2 + 2 * at] | (upper & 1) << 8, second = block[3 + 2 * at] | (upper & 2) << 7;
        return with_signs(four_and_four_levels(format, first, second), sign_masks[block[74 + at]]);
    }
    }
}

// Half a group's scale is the block's f16 times an odd number: twice this, plus one.
INLINE int scale_step(Format format, const uint8_t *block, int group, int part) {
    switch (format) {
    case IQ1_S: return block[35 + 2 * group] >> 4 & 7;
    case IQ1_M: return (int)(load_bytes(block + 48 + group / 2 * 2, 2) >> 3 * (group % 2 * 2 + part) & 7);
    case IQ2_XXS: return block[9 + 8 * group] >> 4;
    case IQ2_XS: return block[66 + group] >> 4 * part & 15;
    case IQ2_S: return block[74 + group] >> 4 * part & 15;
    case IQ3_XXS: return block[69 + 4 * group] >> 4;
    default: return block[106 + group / 2] >> group % 2 * 4 & 15;
    }
}

// The bits of the block's f16. IQ1_M keeps four of them at the top of each of its last four words.
INLINE uint16_t common_scale(Format format, const uint8_t *block) {
    if (format != IQ1_M) return (uint16_t)load_bytes(block, 2);
    return (uint16_t)(block[49] >> 4 | (block[51] & 0xf0) | block[53] >> 4 << 8 | block[55] >> 4 << 12);
}

INLINE void expand(Format format, const uint8_t *restrict stored, int first, int end, uint8_t *restrict expanded) {
    for (int output = first; output < end; output++) {
        const uint8_t *block = stored + output * LAYOUTS[format].grid_bytes;
        const uint16_t common = common_scale(format, block);
        memcpy(expanded + output * sizeof common, &common, sizeof common);
        UNROLL for (int group = 0; group < SUPER_GROUPS; group++) {
            uint8_t *scales = expanded + header_bytes(EXPANDED) + group * block_bytes(EXPANDED);
            uint8_t *quads = scales + scale_bytes(EXPANDED) + 4 * output;
            UNROLL for (int part = 0; part < 2; part++)
                scales[part * PANEL + output] = (uint8_t)(2 * scale_step(format, block, group, part) + 1);
            UNROLL for (int i = 0; i < GROUP / 8; i++) {
                const uint64_t levels = levels_at(format, block, group, i);
                const uint32_t even = (uint32_t)levels, odd = (uint32_t)(levels >> 32);
                memcpy(quads + 2 * i * 4 * PANEL, &even, 4);
                memcpy(quads + (2 * i + 1) * 4 * PANEL, &odd, 4);
            }
        }
    }
}

void expand_grid(Format format, const uint8_t *stored, int first_output, int end_output, uint8_t *expanded) {
#define EXPAND(constant) if (format == constant) expand(constant, stored, first_output, end_output, expanded);
    EXPAND(IQ1_S) EXPAND(IQ1_M) EXPAND(IQ2_XXS) EXPAND(IQ2_XS) EXPAND(IQ2_S) EXPAND(IQ3_XXS) EXPAND(IQ3_S)
}
