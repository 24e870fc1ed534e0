// A gated delta net's shape, and where its rows and cells keep each head.
#ifndef RINGLET_DELTA_NET_H
#define RINGLET_DELTA_NET_H

#include <stddef.h>
#include <stdint.h>

enum {
    CONV_TAPS = 4,
    MAX_DELTA_DIM = 256,
    STATE_COLUMNS = 16,  // a state is stored in strips of so many: one vector
};

// Rows of one sequence that take its state from one cell to another, or to the same. A negative source is zeros.
typedef struct { int32_t first_row, rows, source, target; } Segment;

typedef struct {
    int span_count, key_heads, value_heads, key_dim, value_dim;
    int tiled;  // value head h reads key head h % key_heads. Otherwise a key head's value heads are neighbours.
    float epsilon;
    const int32_t *starts;  // [span_count + 1]: where each span's segments begin. They run in order.
    const Segment *segments;
    const float *taps;   // [CONV_TAPS][channels], the oldest row's first
    const float *decay;  // {rates [value_heads], biases [value_heads]}
    const float *norm;   // [value_dim]
    // [cell]{states [value_heads][strips][key_dim][STATE_COLUMNS], the convolution's tail for each head}
    float *cells;
    const float *qkvz;       // [rows]{queries, keys, values, output gates}; the first three are the channels
    const float *strengths;  // [rows]{beta's logits [value_heads], the decay's [value_heads]}
    float *out;              // [rows][value_heads][value_dim]
} DeltaNet;

static inline int value_head(const DeltaNet *d, int key_head, int member) {
    return d->tiled ? member * d->key_heads + key_head : key_head * (d->value_heads / d->key_heads) + member;
}

static inline int first_value(const DeltaNet *d, int head) { return 2 * d->key_heads * d->key_dim + head * d->value_dim; }
static inline size_t delta_channels(const DeltaNet *d) { return first_value(d, d->value_heads); }
static inline size_t delta_row_width(const DeltaNet *d) { return first_value(d, 2 * d->value_heads); }
static inline size_t in_whole_strips(size_t floats) { return (floats + STATE_COLUMNS - 1) / STATE_COLUMNS * STATE_COLUMNS; }
static inline size_t delta_state_floats(const DeltaNet *d) { return d->key_dim * in_whole_strips(d->value_dim); }
static inline float *delta_tails(const DeltaNet *d, float *cell) { return cell + d->value_heads * delta_state_floats(d); }

static inline size_t delta_cell_floats(const DeltaNet *d) {
    return d->value_heads * delta_state_floats(d) + in_whole_strips((CONV_TAPS - 1) * delta_channels(d));
}

#endif
