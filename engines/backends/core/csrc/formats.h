// How a matrix of each format lies in memory. docs/kernels.md draws them, and engines/formats/layouts.py
// is the twin of this file.
//
// A matrix is [panels][groups] blocks of PANEL x GROUP weights. A quantized block has its scales, the low
// bits of its levels, and then any upper bits. In some formats each run of SUPER_GROUPS blocks has a header.
#ifndef RINGLET_FORMATS_H
#define RINGLET_FORMATS_H

#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 32,  // output rows stored, and computed, together
    GROUP = 32,  // inputs in a block
    SUPER_GROUPS = 8,
    MAX_TABLE_BYTES = 2048 * 8,
};

typedef enum {
    F32, BF16, Q8, Q4, Q4_K, Q5_K, Q6_K, Q2_K, Q3_K, Q4_1, Q5_0, Q5_1, IQ4_NL, IQ4_XS, MXFP4,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,
    EXPANDED,  // never stored: what a super-group of a grid format becomes while it is in use
} Format;

typedef enum {
    NO_SCALES,
    F16_SCALES,
    EXPONENT_SCALES,  // the exponent of an f32
    BYTE_SCALES,      // an i8, which multiplies the header's f16
    NIBBLE_SCALES,    // likewise, but the scale is a byte's low four bits and the minimum its high four
} ScaleKind;

// A weight is (level - bias) * scale / 2^halvings - minimum.
typedef struct {
    ScaleKind scales;
    int low_bits, upper_bits;  // of a level
    int parts;                 // of a group, each with a scale of its own
    int bias;
    int minimums;
    int looked_up;  // the stored bits are an index into the format's table of signed levels
    int halvings;
    int grid_bytes;  // in a grid format, of GGUF's own block: one output's super-group
} BlockLayout;

static const BlockLayout LAYOUTS[] = {
    [F32] = {NO_SCALES, 32},
    [BF16] = {NO_SCALES, 16},
    [Q8] = {F16_SCALES, 8, 0, 1},
    [Q4] = {F16_SCALES, 4, 0, 1, .bias = 8},
    [Q4_1] = {F16_SCALES, 4, 0, 1, .minimums = 1},
    [Q5_0] = {F16_SCALES, 4, 1, 1, .bias = 16},
    [Q5_1] = {F16_SCALES, 4, 1, 1, .minimums = 1},
    [Q2_K] = {NIBBLE_SCALES, 2, 0, 2, .minimums = 1},
    [Q3_K] = {BYTE_SCALES, 2, 1, 2, .bias = 4},
    [Q4_K] = {BYTE_SCALES, 4, 0, 1, .minimums = 1},
    [Q5_K] = {BYTE_SCALES, 4, 1, 1, .minimums = 1},
    [Q6_K] = {BYTE_SCALES, 4, 2, 2, .bias = 32},
    [IQ4_NL] = {F16_SCALES, 4, 0, 1, .looked_up = 1},
    [IQ4_XS] = {BYTE_SCALES, 4, 0, 1, .looked_up = 1},
    [MXFP4] = {EXPONENT_SCALES, 4, 0, 1, .bias = 12, .looked_up = 1, .halvings = 1},
    [IQ1_S] = {.halvings = 3, .grid_bytes = 50},
    [IQ1_M] = {.halvings = 3, .grid_bytes = 56},
    [IQ2_XXS] = {.halvings = 3, .grid_bytes = 66},
    [IQ2_XS] = {.halvings = 3, .grid_bytes = 74},
    [IQ2_S] = {.halvings = 3, .grid_bytes = 82},
    [IQ3_XXS] = {.halvings = 2, .grid_bytes = 98},
    [IQ3_S] = {.grid_bytes = 110},
    [EXPANDED] = {BYTE_SCALES, 8, 0, 2, .bias = 64},
};

static inline int is_grid(Format format) { return LAYOUTS[format].grid_bytes > 0; }
static inline int has_header(Format format) { return LAYOUTS[format].scales >= BYTE_SCALES; }
static inline int has_super_groups(Format format) { return has_header(format) || is_grid(format); }

// The format whose blocks a kernel multiplies by.
static inline Format computed_as(Format format) { return is_grid(format) ? EXPANDED : format; }

static inline size_t scale_bytes(Format format) {
    const BlockLayout *layout = &LAYOUTS[format];
    const int sets = layout->parts + (layout->scales == NIBBLE_SCALES ? 0 : layout->minimums);
    return PANEL * sets * (layout->scales == F16_SCALES ? 2 : 1);
}

static inline size_t block_bytes(Format format) {
    return scale_bytes(format) + PANEL * GROUP / 8 * (LAYOUTS[format].low_bits + LAYOUTS[format].upper_bits);
}

static inline size_t header_bytes(Format format) {
    return has_header(format) ? 2 * PANEL * (1 + LAYOUTS[format].minimums) : 0;
}

static inline size_t panel_bytes(Format format, int groups) {
    const size_t of_super_group = header_bytes(format) + PANEL * LAYOUTS[format].grid_bytes;
    return groups * block_bytes(format) + groups / SUPER_GROUPS * of_super_group;
}

// A quad is four consecutive inputs. A byte holds some bits of one level from each of several quads, from
// its lowest bit up. A field says where, after a block's scales, one quad's bits are for the first output.
typedef struct { int start, shift, mask; } BitField;

static inline BitField bit_field(int start, int bits, int quad) {
    return (BitField){start + quad * bits / 8 * 4 * PANEL, quad * bits % 8, (1 << bits) - 1};
}

static inline BitField low_field(Format format, int quad) { return bit_field(0, LAYOUTS[format].low_bits, quad); }

static inline BitField upper_field(Format format, int quad) {
    return bit_field(PANEL * GROUP / 8 * LAYOUTS[format].low_bits, LAYOUTS[format].upper_bits, quad);
}

// Gives a format its 16 levels or its grid, once for the process and before the format is used.
void core_set_table(Format format, const int8_t *table, size_t bytes);

#endif
