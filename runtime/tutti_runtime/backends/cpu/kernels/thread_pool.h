// A work-stealing thread pool, for cores that other processes use too.
//
// Stages run side by side on the same cores, so any thread may be descheduled for milliseconds. Workers
// therefore claim tasks one by one, and the caller waits only for tasks that were claimed: there is no
// barrier for a descheduled thread to block. An idle worker yields its core, and soon goes to sleep.
//
// Each thread begins on a share of neighbouring tasks, which read neighbouring memory, and then helps
// with the others' shares.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "prefetch.h"

// Returns 0, or 1 if it ran out of memory. So does every function that runs tasks.
typedef long (*task_fn)(const void *job, long task);

// Longer than Python takes between two calls of one step, so that no call has to wake a worker.
#define STAY_AWAKE_NANOSECONDS 400000
#define MAX_THREADS 256
#define MAX_PREFETCH (256 * 1024)  // Bytes. They must stay in the second-level cache.

static struct {
    pthread_mutex_t in_use, sleep_lock;
    pthread_cond_t wake;
    atomic_long workers;
    _Alignas(64) task_fn run;
    const void *job;
    long tasks;
    const char *_Atomic next_memory;
    atomic_long next_panels, next_panel_bytes;
    _Alignas(64) atomic_long unfinished, failed, sleepers;
    struct { _Alignas(64) atomic_long unclaimed; } shares[MAX_THREADS];
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static long share_start(long share) { return (pool.tasks * share + pool.workers) / (pool.workers + 1); }
static int has_tasks(long share) { return pool.shares[share].unclaimed > 0; }

// Tells the threads what the job after the next one will read, so that they can prefetch it.
static void hint_next_read(const char *memory, long panels, long panel_bytes) {
    atomic_store_explicit(&pool.next_panels, panels, memory_order_relaxed);
    atomic_store_explicit(&pool.next_panel_bytes, panel_bytes, memory_order_relaxed);
    atomic_store_explicit(&pool.next_memory, memory, memory_order_release);
}

// A step is bound by memory, so a waiting thread prefetches the start of each stream of its next share.
static void prefetch_or_yield(long own) {
    static _Thread_local const char *memory;
    static _Thread_local streams next;
    static _Thread_local lookahead ahead;
    if (memory != pool.next_memory) {
        memory = pool.next_memory;
        long threads = pool.workers + 1, panels = pool.next_panels, bytes = pool.next_panel_bytes;
        next = (streams){memory + panels * own / threads * bytes, CEIL_DIV(panels, STREAMS * threads) * bytes, STREAMS};
        ahead = (lookahead){next.first, 512};
    }
    if (ahead.at - next.first < MIN(next.distance, MAX_PREFETCH / STREAMS)) fetch_streams(&ahead, next);
    else sched_yield();
}

static void run_tasks(long own) {
    long threads = pool.workers + 1;
    for (long i = 0; i < threads && pool.unfinished; i++) {
        // A claim that succeeds keeps the job from ending, so the job's fields are safe to read after it.
        long share = (own + i) % threads, done = 0;
        for (long left; has_tasks(share) && (left = pool.shares[share].unclaimed--) > 0; done++)
            if (pool.run(pool.job, share_start(share + 1) - left)) pool.failed = 1;
        // At once, so that the job does not wait while this thread looks through many other shares.
        if (done) pool.unfinished -= done;
    }
}

static void *work(void *number) {
    for (long own = (long)number;;) {
        long until = nanoseconds() + STAY_AWAKE_NANOSECONDS;
        while (!has_tasks(own) && nanoseconds() < until) prefetch_or_yield(own);
        if (!has_tasks(own)) {
            pthread_mutex_lock(&pool.sleep_lock);
            pool.sleepers++;
            if (!has_tasks(own)) pthread_cond_wait(&pool.wake, &pool.sleep_lock);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.sleep_lock);
        }
        run_tasks(own);
    }
    return NULL;
}

// Grows the pool to this many threads, the caller's own included.
void use_threads(long threads) {
    pthread_mutex_lock(&pool.in_use);
    for (pthread_t thread; pool.workers + 1 < threads && pool.workers + 1 < MAX_THREADS; pool.workers++) {
        if (pthread_create(&thread, NULL, work, (void *)(pool.workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_mutex_unlock(&pool.in_use);
}

static long in_parallel(task_fn run, const void *job, long tasks) {
    long failed = 0;
    // While another thread has the pool (Whisper beside the step loop), this one works alone.
    if (tasks <= 1 || pthread_mutex_trylock(&pool.in_use)) {
        for (long task = 0; task < tasks; task++) failed |= run(job, task);
        return failed;
    }
    pool.run = run, pool.job = job, pool.tasks = tasks;
    atomic_store_explicit(&pool.failed, 0, memory_order_relaxed);
    atomic_store_explicit(&pool.unfinished, tasks, memory_order_relaxed);
    // One fence for all shares: a fence after each would wait for each thread's cache line in turn.
    for (long share = pool.workers; share >= 0; share--)
        atomic_store_explicit(&pool.shares[share].unclaimed, share_start(share + 1) - share_start(share), memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.sleep_lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleep_lock);
    }
    run_tasks(0);
    while (pool.unfinished) prefetch_or_yield(0);
    failed = pool.failed;
    pthread_mutex_unlock(&pool.in_use);
    return failed;
}

// Working memory that a thread keeps from call to call: one buffer for a task, and the others for callers of tasks.
enum purpose { FOR_TASK, FOR_CALLER, FOR_EXPERTS, FOR_STAGING, PURPOSES };
typedef struct { void *memory; long bytes; } scratch;
static _Thread_local scratch scratches[PURPOSES];
static pthread_key_t at_thread_exit;

static void free_scratches(void *own) {
    for (int i = 0; i < PURPOSES; i++) free(((scratch *)own)[i].memory);
}

__attribute__((constructor)) static void watch_thread_exits(void) { pthread_key_create(&at_thread_exit, free_scratches); }

static void *scratch_memory(enum purpose purpose, long bytes) {
    scratch *own = scratches + purpose;
    if (own->bytes < bytes) {
        free(own->memory);
        own->bytes = (bytes + bytes / 4 + 63) / 64 * 64;
        if (!(own->memory = aligned_alloc(64, own->bytes))) own->bytes = 0;
        pthread_setspecific(at_thread_exit, scratches);
    }
    return own->memory;
}
