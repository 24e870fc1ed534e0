// The caller works too, and waits for items, never for threads: a worker that the operating
// system is slow to wake holds nothing up.
#include "pool.h"

#include <stdlib.h>

#ifdef _WIN32
#include <windows.h>
typedef volatile LONG Counter;
typedef HANDLE Thread;
typedef SRWLOCK Mutex;
typedef CONDITION_VARIABLE Condition;
#define THREAD_MAIN(name) static DWORD WINAPI name(void *argument)
#define counter_get(c) InterlockedOr(c, 0)
#define counter_add(c, n) InterlockedExchangeAdd(c, n)
#define counter_swap(c, old, to) (InterlockedCompareExchange(c, to, old) == (old))
#define thread_start(t, main, argument) ((*(t) = CreateThread(NULL, 0, main, argument, 0, NULL)) != NULL)
#define thread_join(t) (WaitForSingleObject(t, INFINITE), CloseHandle(t))
#define thread_yield() SwitchToThread()
#define sync_open(m, c) (InitializeSRWLock(m), InitializeConditionVariable(c))
#define sync_close(m, c) ((void)0)
#define mutex_lock AcquireSRWLockExclusive
#define mutex_unlock ReleaseSRWLockExclusive
#define condition_wait(c, m) SleepConditionVariableSRW(c, m, INFINITE, 0)
#define condition_wake WakeAllConditionVariable
#else
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
typedef atomic_int Counter;
typedef pthread_t Thread;
typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
#define THREAD_MAIN(name) static void *name(void *argument)
#define counter_get atomic_load
#define counter_add atomic_fetch_add
#define counter_swap(c, old, to) atomic_compare_exchange_weak(c, &(old), to)
// Attention keeps about 300 KB on the stack, and musl gives a thread 128 KB.
static int thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return 0;
    pthread_attr_setstacksize(&attributes, 1 << 20);
    const int started = pthread_create(thread, &attributes, run, argument) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}
#define thread_join(t) pthread_join(t, NULL)
#define thread_yield() sched_yield()
#define sync_open(m, c) (pthread_mutex_init(m, NULL), pthread_cond_init(c, NULL))
#define sync_close(m, c) (pthread_mutex_destroy(m), pthread_cond_destroy(c))
#define mutex_lock pthread_mutex_lock
#define mutex_unlock pthread_mutex_unlock
#define condition_wait pthread_cond_wait
#define condition_wake pthread_cond_broadcast
#endif

// A worker polls through the gap between two operations, and sleeps through any longer one.
enum { POLLS_BEFORE_SLEEP = 1000 };

struct Pool {
    // Read only by a thread that holds an item, so the job can't end or change under it.
    Task task;
    const void *job;
    int items;

    Counter unclaimed, unfinished, sleepers, closing;
    Mutex mutex;
    Condition wake;
    int workers;
    Thread threads[];
};

static void work(Pool *pool) {
    for (int left; (left = counter_get(&pool->unclaimed)) > 0;) {
        if (!counter_swap(&pool->unclaimed, left, left - 1)) continue;
        pool->task(pool->job, pool->items - left);
        counter_add(&pool->unfinished, -1);
    }
}

static int idle(Pool *pool) { return !counter_get(&pool->unclaimed) && !counter_get(&pool->closing); }

THREAD_MAIN(worker) {
    Pool *pool = argument;
    while (!counter_get(&pool->closing)) {
        work(pool);
        for (int polls = 0; polls < POLLS_BEFORE_SLEEP && idle(pool); polls++) thread_yield();
        if (!idle(pool)) continue;
        mutex_lock(&pool->mutex);
        counter_add(&pool->sleepers, 1);
        while (idle(pool)) condition_wait(&pool->wake, &pool->mutex);
        counter_add(&pool->sleepers, -1);
        mutex_unlock(&pool->mutex);
    }
    return 0;
}

static void wake_sleepers(Pool *pool) {
    if (!counter_get(&pool->sleepers)) return;
    mutex_lock(&pool->mutex);
    condition_wake(&pool->wake);
    mutex_unlock(&pool->mutex);
}

Pool *pool_open(int threads) {
    Pool *pool = calloc(1, sizeof *pool + (size_t)threads * sizeof(Thread));
    if (!pool) return NULL;
    sync_open(&pool->mutex, &pool->wake);
    for (; pool->workers < threads - 1; pool->workers++) {
        if (!thread_start(&pool->threads[pool->workers], worker, pool)) {
            pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_close(Pool *pool) {
    counter_add(&pool->closing, 1);
    wake_sleepers(pool);
    for (int i = 0; i < pool->workers; i++) thread_join(pool->threads[i]);
    sync_close(&pool->mutex, &pool->wake);
    free(pool);
}

void pool_run(Pool *pool, Task task, const void *job, int items) {
    if (items == 1 || !pool->workers) {
        for (int item = 0; item < items; item++) task(job, item);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->items = items;
    counter_add(&pool->unfinished, items);
    counter_add(&pool->unclaimed, items);
    wake_sleepers(pool);
    work(pool);
    while (counter_get(&pool->unfinished)) thread_yield();
}
