// Threads that share out numbered items.
//
// The API and Redis take cores away at any moment. So a job is over when its items are done, not when every thread has
// turned up, and a thread that runs out of items takes those of the others. A thread's own items are consecutive,
// which lets it prefetch the next.
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "simd.h"

// How long a thread spins before it gives up its core.
#define SPIN_NANOSECONDS 60000

typedef void (*Task)(const void *job, int item, int thread);

// A number to wait on.
typedef struct {
    _Alignas(128) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Signal;

typedef struct {
    _Alignas(128) atomic_int left;
    int end, index;
    pthread_t thread;
    struct Pool *pool;
} Share;

typedef struct Pool {
    Signal started, finished;
    _Alignas(128) atomic_int unfinished;
    // Read only by a thread that holds an item, and so never while they are being replaced.
    Task task;
    const void *job;
    atomic_int threads, closing;
    Share shares[];
} Pool;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void await_change(Signal *signal, unsigned seen) {
    for (int64_t deadline = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < deadline;) {
        if (signal->value != seen) return;
#if defined(__x86_64__)
        _mm_pause();
#endif
    }
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value == seen) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static void announce(Signal *signal) {
    signal->value++;
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->lock);
    pthread_mutex_unlock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
}

static void drain(Pool *pool, int thread) {
    int done = 0, threads = pool->threads;
    for (int turn = 0; turn < threads; turn++) {
        Share *share = &pool->shares[(thread + turn) % threads];
        for (int left = share->left; left > 0;) {
            if (!atomic_compare_exchange_weak(&share->left, &left, left - 1)) continue;
            pool->task(pool->job, share->end - left, thread);
            done++;
            left--;
        }
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) announce(&pool->finished);
}

static void *serve(void *argument) {
    Share *own = argument;
    for (Pool *pool = own->pool;;) {
        unsigned seen = pool->started.value;
        if (pool->closing) return NULL;
        drain(pool, own->index);
        await_change(&pool->started, seen);
    }
}

// The caller works too, as thread 0.
static void share_out(Pool *pool, int items, Task task, const void *job) {
    int threads = pool->threads;
    if (items <= 1 || threads == 1) {
        for (int item = 0; item < items; item++) task(job, item, 0);
        return;
    }
    unsigned seen = pool->finished.value;
    pool->task = task;
    pool->job = job;
    pool->unfinished = items;
    for (int thread = 0; thread < threads; thread++) {
        Share *share = &pool->shares[thread];
        share->end = (int64_t)items * (thread + 1) / threads;
        share->left = share->end - (int64_t)items * thread / threads;
    }
    announce(&pool->started);
    drain(pool, 0);
    await_change(&pool->finished, seen);
}

// Where the system refuses a thread, the pool makes do with fewer.
Pool *open_pool(int threads) {
    size_t size = sizeof(Pool) + threads * sizeof(Share);
    Pool *pool = aligned_alloc(_Alignof(Pool), size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    Signal *signals[] = {&pool->started, &pool->finished};
    for (int i = 0; i < 2; i++) {
        pthread_mutex_init(&signals[i]->lock, NULL);
        pthread_cond_init(&signals[i]->changed, NULL);
    }
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Share *share = &pool->shares[pool->threads];
        share->index = pool->threads;
        share->pool = pool;
        if (pthread_create(&share->thread, NULL, serve, share)) break;
    }
    return pool;
}

void close_pool(Pool *pool) {
    pool->closing = 1;
    announce(&pool->started);
    for (int thread = 1; thread < pool->threads; thread++) pthread_join(pool->shares[thread].thread, NULL);
    free(pool);
}
