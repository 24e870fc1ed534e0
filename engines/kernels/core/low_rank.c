// One adapter's update to one projection: down to its rank, and up again into the rows that use it.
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

int core_low_rank(Core *core, const LowRank *l) {
    const size_t bytes = (size_t)l->row_count * l->rank * sizeof(float);
    if (!bytes) return 0;
    float *low = core_scratch(core, bytes);  // [row_count][rank]
    if (!low) return 1;
    memset(low, 0, bytes);
    const Strips down = {l->format, l->weights, l->x, low, l->rows, NULL, l->inputs, l->rank, l->inputs, l->rank};
    const uint8_t *next = add_product(core, &down, l->row_count);
    for (size_t row = 0; row < (size_t)l->row_count; row++)
        for (int r = 0; r < l->rank; r++) low[row * l->rank + r] *= l->scales[r] * l->shares[row];
    for (const Patch *p = l->patches; p < l->patches + l->patch_count; low += p++->rank) {
        const Strips up = {l->format, next, low, l->out + p->first_output, NULL, l->rows,
                           l->rank, l->outputs, p->rank, p->outputs};
        next = add_product(core, &up, l->row_count);
    }
    return 0;
}
