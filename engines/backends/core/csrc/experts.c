// A mixture of experts. It works on one copy of a row for each expert that the row chose, sorted
// by expert, so that each expert's weights are read once.
#include <string.h>

#include "state.h"

typedef struct {
    int32_t *starts;  // [experts + 1]: where each one's copies begin
    int32_t *active;  // the experts that have any
    int32_t *copies;  // [rows][chosen]: each row's
    float *weights;   // [rows][chosen]
    int active_count;
} Routing;

void core_route(Core *core, float *logits, int32_t *choices, float *weights, int rows, int experts, int chosen,
                int normalize) {
    for (int row = 0; row < rows; row++) {
        float *shares = logits + (size_t)row * experts, total = 0;
        core->isa->softmax(shares, experts);
        for (int k = row * chosen; k < (row + 1) * chosen; k++) {
            int best = 0;
            for (int other = 1; other < experts; other++) best = shares[other] > shares[best] ? other : best;
            total += weights[k] = shares[best];
            shares[choices[k] = best] = -1;
        }
        for (int k = row * chosen; normalize && k < (row + 1) * chosen; k++) weights[k] /= total;
    }
}

void core_mix(Core *core, const float *outputs, const float *weights, float *out, int rows, int chosen, int width) {
    memset(out, 0, (size_t)rows * width * sizeof(float));
    for (size_t k = 0; k < (size_t)rows * chosen; k++)
        core->isa->add_scaled(outputs + k * width, weights[k], out + k / chosen * width, width);
}

static void route(Core *core, const Experts *e, Routing *r) {
    core_route(core, e->logits, r->copies, r->weights, e->rows, e->experts, e->chosen, e->normalize);
    memset(r->starts, 0, (e->experts + 1) * sizeof *r->starts);
    for (int k = 0; k < e->rows * e->chosen; k++) r->starts[r->copies[k]]++;
    // A counting sort: `starts` holds each expert's count, then its end, and then its start.
    for (int expert = 0; expert < e->experts; expert++)
        if (r->starts[expert]) r->active[r->active_count++] = expert;
    for (int expert = 1; expert <= e->experts; expert++) r->starts[expert] += r->starts[expert - 1];
    for (int k = e->rows * e->chosen - 1; k >= 0; k--) r->copies[k] = --r->starts[r->copies[k]];
}

typedef struct { const Isa *isa; const Linear *all; const Routing *routing; int pieces; } Stack;

static void multiply_item(const void *job, int item) {
    const Stack *s = job;
    const int expert = s->routing->active[item / s->pieces], piece = item % s->pieces;
    const size_t first = s->routing->starts[expert];
    Linear one = *s->all;
    const int panels = ceil_div(one.outputs, PANEL), groups = ceil_div(one.inputs, GROUP);
    one.weights += (size_t)expert * panels * panel_bytes(one.format, groups);
    one.x += first * one.inputs;
    one.quantized += first * groups;
    one.out += first * one.outputs;
    one.rows = s->routing->starts[expert + 1] - (int)first;
    s->isa->multiply(&one, panels * piece / s->pieces, panels * (piece + 1) / s->pieces);
}

// All the experts make one job: each alone is too small to be worth sharing out.
static void multiply_stack(Core *core, const Routing *routing, const Linear *all) {
    const int pieces = ceil_div(core->threads * ITEMS_PER_THREAD, routing->active_count);
    quantize_rows(core, all);
    const double work = (double)all->rows * all->inputs * all->outputs;
    run_items(core, work, multiply_item, &(Stack){core->isa, all, routing, pieces}, routing->active_count * pieces);
}

typedef struct { const Experts *experts; const Routing *routing; float *wide; } Copies;

static void spread_row(const Isa *isa, const void *job, size_t row) {
    const Copies *c = job;
    const size_t width = c->experts->width, chosen = c->experts->chosen;
    for (size_t k = row * chosen; k < (row + 1) * chosen; k++)
        memcpy(c->wide + c->routing->copies[k] * width, c->experts->x + row * width, width * sizeof(float));
}

static void combine_row(const Isa *isa, const void *job, size_t row) {
    const Copies *c = job;
    const size_t width = c->experts->width, chosen = c->experts->chosen;
    float *out = memset(c->experts->out + row * width, 0, width * sizeof(float));
    for (size_t k = row * chosen; k < (row + 1) * chosen; k++)
        isa->add_scaled(c->wide + c->routing->copies[k] * width, c->routing->weights[k], out, (int)width);
}

int core_experts(Core *core, const Experts *e) {
    const int count = e->rows * e->chosen, widest = e->width > e->mlp_width ? e->width : e->mlp_width;
    const size_t n = count, floats = n * (e->width + 3 * (size_t)e->mlp_width + 1), ints = n + 2 * e->experts + 1;
    const size_t groups = n * ceil_div(widest, GROUP);
    if (!count) return 0;
    float *wide = core_scratch(core, floats * sizeof(float) + ints * sizeof(int32_t) + groups * sizeof(Activations));
    if (!wide) return 1;
    float *gate_up = wide + n * e->width, *gated = gate_up + 2 * n * e->mlp_width;
    int32_t *starts = (int32_t *)(wide + floats);
    Activations *quantized = (Activations *)(starts + ints);
    Routing routing = {starts, starts + e->experts + 1, starts + 2 * e->experts + 1, gated + n * e->mlp_width, 0};
    const Copies copies = {e, &routing, wide};

    route(core, e, &routing);
    for_rows(core, spread_row, &copies, e->rows);
    multiply_stack(core, &routing, &(Linear){e->gate_up_format, e->gate_up, wide, NULL, quantized, gate_up, count,
                                             e->width, 2 * e->mlp_width});
    core_gate(core, gate_up, gated, count, e->mlp_width, 0);
    multiply_stack(core, &routing, &(Linear){e->down_format, e->down, gated, NULL, quantized, wide, count,
                                             e->mlp_width, e->width});
    for_rows(core, combine_row, &copies, e->rows);
    return 0;
}
