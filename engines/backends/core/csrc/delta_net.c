// Shares out a gated delta net. An item is one sequence's key head with its value heads, which no other item touches.
#include <string.h>

#include "state.h"

_Static_assert((int)STATE_COLUMNS == (int)LANES, "a strip's row is one vector");

typedef struct { const Isa *isa; const DeltaNet *net; } Recur;

static void start_floats(const DeltaNet *d, const Segment *s, size_t first, size_t count) {
    float *to = d->cells + s->target * delta_cell_floats(d) + first;
    if (s->source < 0) memset(to, 0, count * sizeof *to);
    else memcpy(to, d->cells + s->source * delta_cell_floats(d) + first, count * sizeof *to);
}

static void start_tail(const DeltaNet *d, const Segment *s, size_t channel, size_t dim) {
    start_floats(d, s, d->value_heads * delta_state_floats(d) + channel * (CONV_TAPS - 1), dim * (CONV_TAPS - 1));
}

// Gives the target this item's share of the source, so that the kernel works in place.
static void start_target(const DeltaNet *d, const Segment *s, int key_head) {
    start_tail(d, s, key_head * d->key_dim, d->key_dim);
    start_tail(d, s, (d->key_heads + key_head) * d->key_dim, d->key_dim);
    for (int member = 0; member < d->value_heads / d->key_heads; member++) {
        const int head = value_head(d, key_head, member);
        start_tail(d, s, first_value(d, head), d->value_dim);
        start_floats(d, s, head * delta_state_floats(d), delta_state_floats(d));
    }
}

static void recur_item(const void *job, int item) {
    const Recur *r = job;
    const DeltaNet *d = r->net;
    const int span = item / d->key_heads, key_head = item % d->key_heads;
    for (const Segment *s = d->segments + d->starts[span]; s < d->segments + d->starts[span + 1]; s++) {
        if (s->source != s->target) start_target(d, s, key_head);
        r->isa->delta_rule(d, s, key_head);
    }
}

double core_delta_work(const DeltaNet *d, int rows) { return 4.0 * rows * d->value_heads * delta_state_floats(d); }

void core_delta_net(Core *core, const DeltaNet *d, int rows) {
    run_items(core, core_delta_work(d, rows), recur_item, &(Recur){core->isa, d}, d->span_count * d->key_heads);
}

typedef struct { float *x; const float *gates; int width, gate_width; } SigmoidGate;

static void sigmoid_gate_row(const Isa *isa, const void *job, size_t row) {
    const SigmoidGate *g = job;
    isa->sigmoid_gate(g->x + row * g->width, g->gates + row * g->gate_width, g->width, g->gate_width == 1);
}

void core_sigmoid_gate(Core *core, float *x, const float *gates, int rows, int width, int gate_width) {
    for_rows(core, sigmoid_gate_row, &(SigmoidGate){x, gates, width, gate_width}, rows);
}
