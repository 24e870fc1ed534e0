// A mixture of experts. It works on one copy of a row for each expert that the row chose, sorted
// by expert, so that each expert's weights are read once.
#include <math.h>
#include <string.h>

#include "state.h"

typedef struct {
    int32_t *starts;  // [experts + 1]: where each one's copies begin
    int32_t *active;  // the experts that have any
    int32_t *copies;  // [rows][chosen]: each row's
    float *weights;   // [rows][chosen]
    int active_count;
} Routing;

static int best_of(const float *merits, int count) {
    int best = 0;
    for (int other = 1; other < count; other++) best = merits[other] > merits[best] ? other : best;
    return best;
}

// Rules out the experts of all but the best groups.
static void limit_groups(const Router *r, float *merits) {
    const int size = r->experts / r->groups;
    float sums[MAX_SIGMOID_EXPERTS];
    char kept[MAX_SIGMOID_EXPERTS] = {0};
    for (int group = 0; group < r->groups; group++) {
        float *own = merits + group * size;
        const int first = best_of(own, size);
        const float largest = own[first];
        own[first] = -INFINITY;
        sums[group] = largest + own[best_of(own, size)];
        own[first] = largest;
    }
    for (int k = 0; k < r->chosen_groups; k++) {
        const int best = best_of(sums, r->groups);
        kept[best] = 1;
        sums[best] = -INFINITY;
    }
    for (int expert = 0; expert < r->experts; expert++)
        if (!kept[expert / size]) merits[expert] = -INFINITY;
}

// Turns a row's logits into the merits by which experts are chosen, and gives their scores.
static void score_by_sigmoid(const Router *r, float *merits, float *scores) {
    for (int expert = 0; expert < r->experts; expert++) {
        // Rounding a double hides the last-bit differences between C libraries.
        scores[expert] = (float)(1 / (1 + exp(-(double)merits[expert])));
        merits[expert] = scores[expert] + (r->choice_bias ? r->choice_bias[expert] : 0);
    }
    if (r->chosen_groups < r->groups) limit_groups(r, merits);
}

void core_route(Core *core, const Router *r, float *logits, int32_t *choices, float *weights, int rows) {
    float sigmoids[MAX_SIGMOID_EXPERTS];
    for (int row = 0; row < rows; row++, choices += r->chosen, weights += r->chosen) {
        float *merits = logits + (size_t)row * r->experts, total = r->sigmoid ? 1e-20f : 0;
        const float *scores = r->sigmoid ? sigmoids : merits;
        if (r->sigmoid) score_by_sigmoid(r, merits, sigmoids);
        else core->isa->softmax(merits, r->experts);
        for (int k = 0; k < r->chosen; k++) {
            choices[k] = best_of(merits, r->experts);
            total += weights[k] = scores[choices[k]];
            merits[choices[k]] = -INFINITY;
        }
        for (int k = 0; r->normalize && k < r->chosen; k++) weights[k] /= total;
        for (int k = 0; r->scales && k < r->chosen; k++) weights[k] *= r->scales[choices[k]];
    }
}

void core_mix(Core *core, const float *outputs, const float *weights, float *out, int rows, int chosen, int width) {
    memset(out, 0, (size_t)rows * width * sizeof(float));
    for (size_t k = 0; k < (size_t)rows * chosen; k++)
        core->isa->add_scaled(outputs + k * width, weights[k], out + k / chosen * width, width);
}

static void route(Core *core, const Experts *e, Routing *r) {
    core_route(core, &e->router, e->logits, r->copies, r->weights, e->rows);
    memset(r->starts, 0, (e->router.experts + 1) * sizeof *r->starts);
    for (int k = 0; k < e->rows * e->router.chosen; k++) r->starts[r->copies[k]]++;
    // A counting sort: `starts` holds each expert's count, then its end, and then its start.
    for (int expert = 0; expert < e->router.experts; expert++)
        if (r->starts[expert]) r->active[r->active_count++] = expert;
    for (int expert = 1; expert <= e->router.experts; expert++) r->starts[expert] += r->starts[expert - 1];
    for (int k = e->rows * e->router.chosen - 1; k >= 0; k--) r->copies[k] = --r->starts[r->copies[k]];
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

int core_stacked_linear(Core *core, Format format, const uint8_t *weights, const float *x, float *out, int count,
                        int rows, int inputs, int outputs) {
    const size_t ints = 2 * (size_t)count + 1, groups = (size_t)count * rows * ceil_div(inputs, GROUP);
    if (!count || !rows) return 0;
    int32_t *starts = core_scratch(core, ints * sizeof *starts + groups * sizeof(Activations));
    if (!starts) return 1;
    const Routing routing = {.starts = starts, .active = starts + count + 1, .active_count = count};
    for (int i = 0; i <= count; i++) starts[i] = i * rows;
    for (int i = 0; i < count; i++) routing.active[i] = i;
    multiply_stack(core, &routing, &(Linear){format, weights, x, NULL, (Activations *)(starts + ints), out,
                                             count * rows, inputs, outputs});
    return 0;
}

static void add_biases(const Routing *routing, const float *biases, float *copies, size_t width) {
    for (int i = 0; biases && i < routing->active_count; i++) {
        const int expert = routing->active[i];
        for (int copy = routing->starts[expert]; copy < routing->starts[expert + 1]; copy++)
            for (size_t at = 0; at < width; at++) copies[copy * width + at] += biases[expert * width + at];
    }
}

// Rewrites the gate and up so that SiLU's gating gives gate * sigmoid(alpha * gate) * (up + 1), both clamped.
// `CoreOps.clamped_gate` takes the same steps.
static void clamp_gates(float *gate_up, size_t rows, int width, float limit, float alpha) {
    for (size_t row = 0; row < rows; row++) {
        float *gate = gate_up + 2 * row * width, *up = gate + width;
        for (int i = 0; i < width; i++) gate[i] = (gate[i] > limit ? limit : gate[i]) * alpha;
        for (int i = 0; i < width; i++) up[i] = ((up[i] > limit ? limit : up[i] < -limit ? -limit : up[i]) + 1) / alpha;
    }
}

typedef struct { const Experts *experts; const Routing *routing; float *wide; } Copies;

static void spread_row(const Isa *isa, const void *job, size_t row) {
    const Copies *c = job;
    const size_t width = c->experts->width, chosen = c->experts->router.chosen;
    for (size_t k = row * chosen; k < (row + 1) * chosen; k++)
        memcpy(c->wide + c->routing->copies[k] * width, c->experts->x + row * width, width * sizeof(float));
}

static void combine_row(const Isa *isa, const void *job, size_t row) {
    const Copies *c = job;
    const size_t width = c->experts->width, chosen = c->experts->router.chosen;
    float *out = memset(c->experts->out + row * width, 0, width * sizeof(float));
    for (size_t k = row * chosen; k < (row + 1) * chosen; k++)
        isa->add_scaled(c->wide + c->routing->copies[k] * width, c->routing->weights[k], out, (int)width);
}

int core_experts(Core *core, const Experts *e) {
    const int experts = e->router.experts, count = e->rows * e->router.chosen;
    const int widest = e->width > e->mlp_width ? e->width : e->mlp_width;
    const size_t n = count, floats = n * (e->width + 3 * (size_t)e->mlp_width + 1), ints = n + 2 * experts + 1;
    const size_t groups = n * ceil_div(widest, GROUP);
    if (!count) return 0;
    float *wide = core_scratch(core, floats * sizeof(float) + ints * sizeof(int32_t) + groups * sizeof(Activations));
    if (!wide) return 1;
    float *gate_up = wide + n * e->width, *gated = gate_up + 2 * n * e->mlp_width;
    int32_t *starts = (int32_t *)(wide + floats);
    Activations *quantized = (Activations *)(starts + ints);
    Routing routing = {starts, starts + experts + 1, starts + 2 * experts + 1, gated + n * e->mlp_width, 0};
    const Copies copies = {e, &routing, wide};

    route(core, e, &routing);
    for_rows(core, spread_row, &copies, e->rows);
    multiply_stack(core, &routing, &(Linear){e->gate_up_format, e->gate_up, wide, NULL, quantized, gate_up, count,
                                             e->width, 2 * e->mlp_width});
    add_biases(&routing, e->gate_up_bias, gate_up, 2 * e->mlp_width);
    if (e->limit) clamp_gates(gate_up, n, e->mlp_width, e->limit, e->alpha);
    core_gate(core, gate_up, gated, count, e->mlp_width, e->gelu);
    multiply_stack(core, &routing, &(Linear){e->down_format, e->down, gated, NULL, quantized, wide, count,
                                             e->mlp_width, e->width});
    add_biases(&routing, e->down_bias, wide, e->width);
    for_rows(core, combine_row, &copies, e->rows);
    return 0;
}
