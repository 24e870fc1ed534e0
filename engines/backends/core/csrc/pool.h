// A pool of threads that share out the items of one job at a time.
#ifndef RINGLET_POOL_H
#define RINGLET_POOL_H

typedef struct Pool Pool;
typedef void (*Task)(const void *job, int item);

Pool *pool_open(int threads);  // the caller counts as one of them; NULL if they can't be had
void pool_close(Pool *pool);
void pool_run(Pool *pool, Task task, const void *job, int items);  // returns when all are done

#endif
