// What core.c, experts.c and low_rank.c share.
#ifndef RINGLET_STATE_H
#define RINGLET_STATE_H

#include "isa.h"
#include "pool.h"

enum { ITEMS_PER_THREAD = 4 };  // lets fast cores take over from slow ones

struct Core {
    const Isa *isa;
    Pool *pool;
    int threads;
    void *scratch;
    size_t scratch_bytes;
};

typedef void (*RowTask)(const Isa *isa, const void *job, size_t row);

void *core_scratch(Core *core, size_t bytes);  // good until the next call; NULL if out of memory
// Runs the items on the pool or, if they are only a little `work` in multiply-adds, on this thread.
void run_items(Core *core, double work, Task task, const void *job, int items);
void for_rows(Core *core, RowTask task, const void *job, int rows);
void quantize_rows(Core *core, const Linear *linear);

#endif
