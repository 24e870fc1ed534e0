// Adapters' updates to one linear layer: down to each one's rank, and up again into the rows that use it.
#include <string.h>

#include "state.h"

enum {
    ITEM_ROWS = 3 * STRIP_ROWS,  // whole tiles on every instruction set
    ITEM_WEIGHTS = 1 << 14,      // fewer aren't worth handing to another thread
};

typedef struct { const Isa *isa; const Strips *strips; int rows, count, columns; } Grid;

static void grid_item(const void *job, int item) {
    const Grid *g = job;
    const int row = item / g->columns * ITEM_ROWS, column = item % g->columns;
    g->isa->add_strips(g->strips, row, min_int(g->rows, row + ITEM_ROWS), g->count * column / g->columns,
                       g->count * (column + 1) / g->columns);
}

// Returns the end of the weights that it read.
static const uint8_t *add_product(Core *core, const Strips *s, int rows) {
    const int count = ceil_div(s->outputs, LANES), worth = ceil_div(count, ceil_div(ITEM_WEIGHTS, LANES * s->inputs));
    const int columns = min_int(worth, core->threads);
    pool_run(core->pool, grid_item, &(Grid){core->isa, s, rows, count, columns}, ceil_div(rows, ITEM_ROWS) * columns);
    return s->weights + count * strip_bytes(s->format, s->inputs);
}

static void add_term(Core *core, const float *x, float *out, const LowRank *l, const Users *users, float *low) {
    const Patch *end = l->patches + l->patch_count;
    const float *scales = (const float *)end, *shares = (const float *)(users->rows + users->count);
    memset(low, 0, (size_t)users->count * l->rank * sizeof *low);  // [users][rank]
    const Strips down = {l->format, (const uint8_t *)l + l->weights_at, x, low, users->rows, NULL,
                         l->inputs, l->rank, l->inputs, l->rank};
    const uint8_t *next = add_product(core, &down, users->count);
    for (size_t row = 0; row < (size_t)users->count; row++)
        for (int r = 0; r < l->rank; r++) low[row * l->rank + r] *= scales[r] * shares[row];
    for (const Patch *p = l->patches; p < end; low += p++->rank) {
        const Strips up = {l->format, next, low, out + p->first_output, NULL, users->rows,
                           l->rank, l->outputs, p->rank, p->outputs};
        next = add_product(core, &up, users->count);
    }
}

int core_low_rank(Core *core, const float *x, float *out, const Term *terms, int count) {
    for (const Term *t = terms; t < terms + count; t++) {
        float *low = core_scratch(core, (size_t)t->users->count * t->update->rank * sizeof *low);
        if (!low) return 1;
        add_term(core, x, out, t->update, t->users, low);
    }
    return 0;
}
