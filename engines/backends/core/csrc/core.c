// Cuts each operation into items for the pool. The arithmetic is in kernels.h.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

enum {
    ITEM_ROWS = 8,  // less isn't worth handing to another thread
    // Rows multiplied in one sweep of the weights: their activations should stay in the L2 cache.
    SWEEP_ROWS = 64,
    SHARED_WORK = 1 << 16,  // fewer multiply-adds are done before another thread could join in
};

const char *core_instruction_set(int rank) {
    const Isa *isa = supported_isa(rank);
    return isa ? isa->name : NULL;
}

Core *core_open(const char *instruction_set, int threads) {
    const Isa *isa;
    for (int rank = 0; (isa = supported_isa(rank)) && strcmp(isa->name, instruction_set);) rank++;
    Core *core = isa && threads > 0 ? calloc(1, sizeof *core) : NULL;
    if (!core) return NULL;
    core->isa = isa;
    core->threads = threads;
    if ((core->pool = pool_open(threads))) return core;
    free(core);
    return NULL;
}

void core_close(Core *core) {
    pool_close(core->pool);
    free(core->scratch);
    free(core);
}

void *core_scratch(Core *core, size_t bytes) {
    if (bytes > core->scratch_bytes) {
        free(core->scratch);
        core->scratch_bytes = (core->scratch = malloc(bytes)) ? bytes : 0;
    }
    return core->scratch;
}

void run_items(Core *core, double work, Task task, const void *job, int items) {
    if (work >= SHARED_WORK) pool_run(core->pool, task, job, items);
    else for (int item = 0; item < items; item++) task(job, item);
}

typedef struct { const Isa *isa; RowTask task; const void *job; int rows; } Rows;

static void rows_item(const void *job, int item) {
    const Rows *r = job;
    const int end = min_int(r->rows, (item + 1) * ITEM_ROWS);
    for (int row = item * ITEM_ROWS; row < end; row++) r->task(r->isa, r->job, row);
}

void for_rows(Core *core, RowTask task, const void *job, int rows) {
    pool_run(core->pool, rows_item, &(Rows){core->isa, task, job, rows}, ceil_div(rows, ITEM_ROWS));
}

typedef struct { const Isa *isa; const Linear *linear; int panels, items; } Sweep;

static void quantize_row(const Isa *isa, const void *job, size_t row) { isa->quantize_row(job, (int)row); }

void quantize_rows(Core *core, const Linear *linear) {
    if (linear->format >= Q8) for_rows(core, quantize_row, linear, linear->rows);
}

static void sweep_item(const void *job, int item) {
    const Sweep *s = job;
    s->isa->multiply(s->linear, s->panels * item / s->items, s->panels * (item + 1) / s->items);
}

int core_linear(Core *core, Format format, const uint8_t *weights, const float *x, const float *add,
                float *out, int rows, int inputs, int outputs) {
    Activations *quantized = core_scratch(core, SWEEP_ROWS * ceil_div(inputs, GROUP) * sizeof *quantized);
    if (!quantized) return 1;
    const int panels = ceil_div(outputs, PANEL);
    const int alone = core->threads == 1 || (double)rows * inputs * outputs < SHARED_WORK;
    const int items = alone ? 1 : min_int(panels, core->threads * ITEMS_PER_THREAD);
    for (int row = 0, sweeps = ceil_div(rows, SWEEP_ROWS); sweeps > 0; sweeps--) {
        const size_t at = (size_t)row * outputs;
        const Linear linear = {format, weights, x + (size_t)row * inputs, add ? add + at : NULL,
                               quantized, out + at, ceil_div(rows - row, sweeps), inputs, outputs};
        quantize_rows(core, &linear);
        pool_run(core->pool, sweep_item, &(Sweep){core->isa, &linear, panels, items}, items);
        row += linear.rows;
    }
    return 0;
}

typedef struct { const float *x, *weight; float *out; int row_width, pieces, width; float epsilon; } Norm;

static void norm_row(const Isa *isa, const void *job, size_t row) {
    const Norm *n = job;
    for (int piece = 0; piece < n->pieces; piece++) {
        const size_t at = row * n->row_width + piece * n->width;
        isa->rms_norm(n->x + at, n->weight + piece * n->width, n->out + at, n->width, n->epsilon);
    }
}

void core_rms_norm(Core *core, const float *x, const float *weight, float *out, int rows, int row_width,
                   int pieces, int width, float epsilon) {
    for_rows(core, norm_row, &(Norm){x, weight, out, row_width, pieces, width, epsilon}, rows);
}

typedef struct { const float *x; float *out; int width, gelu; } Gate;

static void gate_row(const Isa *isa, const void *job, size_t row) {
    const Gate *g = job;
    const float *gates = g->x + 2 * row * g->width;
    isa->gate(gates, gates + g->width, g->out + row * g->width, g->width, g->gelu);
}

void core_gate(Core *core, const float *x, float *out, int rows, int width, int gelu) {
    for_rows(core, gate_row, &(Gate){x, out, width, gelu}, rows);
}

void core_soft_cap(Core *core, float *x, int rows, int width, float cap) {
    for (size_t row = 0; row < (size_t)rows; row++) core->isa->soft_cap(x + row * width, width, cap);
}

void core_rotation(const float *frequencies, float *out, int position, int rows, int pairs, float scale) {
    for (int row = 0; row < rows; row++, out += 2 * pairs) {
        for (int i = 0; i < pairs; i++) {
            // The angle is rounded to f32, as it was in training. Rounding a double cosine hides
            // the last-bit differences between C libraries.
            const float angle = (float)(position + row) * frequencies[i];
            out[i] = (float)cos(angle) * scale;
            out[pairs + i] = (float)sin(angle) * scale;
        }
    }
}

typedef struct { float *x; const float *rotation; int width, heads, head_dim, pairs; } Rope;

static void rope_row(const Isa *isa, const void *job, size_t row) {
    const Rope *r = job;
    isa->rope(r->x + row * r->width, r->rotation + row * 2 * r->pairs, r->heads, r->head_dim, r->pairs);
}

void core_rope(Core *core, float *x, const float *rotation, int rows, int width, int heads, int head_dim, int pairs) {
    for_rows(core, rope_row, &(Rope){x, rotation, width, heads, head_dim, pairs}, rows);
}

typedef struct { const Isa *isa; const Attention *attention; } Attend;

static int items_per_kv_head(const Attention *a, const Span *span) {
    return ceil_div(span->rows * (a->heads / a->kv_heads), ITEM_QUERIES);
}

static void store_item(const void *job, int item) {
    const Attend *j = job;
    const Attention *a = j->attention;
    j->isa->store_kv(a, &a->spans[item / a->kv_heads], item % a->kv_heads);
}

static void attend_item(const void *job, int item) {
    const Attend *j = job;
    const Attention *a = j->attention;
    const Span *span = a->spans;
    int per_head;
    for (; item >= a->kv_heads * (per_head = items_per_kv_head(a, span)); span++) item -= a->kv_heads * per_head;
    j->isa->attend(a, span, item / per_head, item % per_head * ITEM_QUERIES);
}

double core_attention_work(const Attention *a) {
    double pairs = 0;  // of a query and a position that it sees
    for (const Span *span = a->spans; span < a->spans + a->span_count; span++) {
        const int end = span->position + span->rows;
        pairs += (double)span->rows * (a->window ? min_int(a->window, end) : end);
    }
    return 2 * pairs * a->heads * a->head_dim;
}

size_t core_page_bytes(const Attention *a) {
    return (size_t)a->kv_heads * kv_vectors(a) * kv_bytes(a->kv_type, ceil_div(a->head_dim, LANES) * LANES);
}

void core_attend(Core *core, const Attention *a) {
    const Attend job = {core->isa, a};
    int items = 0;
    for (int s = 0; s < a->span_count; s++) items += a->kv_heads * items_per_kv_head(a, &a->spans[s]);
    const double work = core_attention_work(a);
    if (!a->borrows_kv) run_items(core, work, store_item, &job, a->span_count * a->kv_heads);
    run_items(core, work, attend_item, &job, items);
}

typedef struct { const Isa *isa; Format format; const float *weights; uint8_t *out; size_t groups; } Quantize;

static void quantize_panel(const void *job, int panel) {
    const Quantize *q = job;
    const size_t stride = q->groups * GROUP;
    for (size_t group = 0; group < q->groups; group++)
        q->isa->quantize_block(q->format, q->weights + panel * stride * PANEL + group * GROUP, stride,
                               q->out + (panel * q->groups + group) * block_bytes(q->format));
}

void core_quantize(Core *core, Format format, const float *weights, uint8_t *out, int panels, int groups) {
    pool_run(core->pool, quantize_panel, &(Quantize){core->isa, format, weights, out, groups}, panels);
}
