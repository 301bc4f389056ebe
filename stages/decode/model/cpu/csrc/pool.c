// A thread pool that shares its cores with other processes.
//
// Each thread has a share of a job's tasks, and takes from the others' when its own is done. The caller waits for
// tasks, never for threads, so a worker that has lost its core costs no more than the task it holds.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "internal.h"

enum { MAX_THREADS = 256, SPINS_PER_CHECK = 128, SPIN_NS = 200000 };

// The tasks left in a share: the next in the low half, the end in the high half. One word, so that a claim by a
// thread that slept through several jobs either fails or is a true claim on the present one.
static struct { _Alignas(128) _Atomic uint64_t range; } shares[MAX_THREADS];

typedef struct {
    _Alignas(128) _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_cond_t raised;
} Counter;

static Counter jobs_begun = {.raised = PTHREAD_COND_INITIALIZER}, tasks_done = {.raised = PTHREAD_COND_INITIALIZER};
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER, caller_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int64_t threads = 1;
static int64_t threads_started = 1;
static Task *current_task;
static const void *current_job;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void raise_by(Counter *counter, int64_t amount) {
    counter->value += amount;
    if (!counter->sleepers) return;
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&counter->raised);
    pthread_mutex_unlock(&sleep_lock);
}

static bool spin_until(Counter *counter, int64_t target, bool yielding) {
    for (int64_t deadline = 0;;) {
        for (int spin = 0; spin < SPINS_PER_CHECK; spin++) {
            if (counter->value >= target) return true;
            RELAX();
        }
        if (!deadline) deadline = now_ns() + SPIN_NS;
        else if (now_ns() > deadline) return false;
        if (yielding) sched_yield();
    }
}

static void sleep_until(Counter *counter, int64_t target) {
    pthread_mutex_lock(&sleep_lock);
    counter->sleepers++;
    while (counter->value < target) pthread_cond_wait(&counter->raised, &sleep_lock);
    counter->sleepers--;
    pthread_mutex_unlock(&sleep_lock);
}

// The owner takes from the front and others from the back, so that the owner reads its weights in one sweep.
static int64_t claim(int64_t share, bool own) {
    uint64_t range = shares[share].range;
    for (;;) {
        uint32_t next = (uint32_t)range, end = range >> 32;
        if (next >= end) return -1;
        uint64_t left = own ? range + 1 : range - (1ULL << 32);
        if (atomic_compare_exchange_weak(&shares[share].range, &range, left)) return own ? next : end - 1;
    }
}

static void work(int64_t self) {
    int64_t count = threads, done = 0;
    if (self >= count) return;
    for (int64_t offset = 0; offset < count; offset++)
        for (int64_t index; (index = claim((self + offset) % count, offset == 0)) >= 0; done++)
            current_task(current_job, index);  // Read after the claim: a job stands until its tasks are counted.
    if (done) raise_by(&tasks_done, done);
}

static void *serve(void *argument) {
    for (int64_t self = (intptr_t)argument;;) {
        int64_t next_job = jobs_begun.value + 1;
        work(self);
        // Between tasks is the cheapest moment to let another process have the core.
        if (self >= threads || !spin_until(&jobs_begun, next_job, true)) sleep_until(&jobs_begun, next_job);
    }
    return NULL;
}

void set_threads(int64_t count) {
    pthread_mutex_lock(&caller_lock);
    for (pthread_t thread; threads_started < smaller(count, MAX_THREADS); threads_started++) {
        if (pthread_create(&thread, NULL, serve, (void *)(intptr_t)threads_started)) break;
        pthread_detach(thread);
    }
    threads = larger(1, smaller(count, threads_started));
    pthread_mutex_unlock(&caller_lock);
}

int64_t thread_count(void) { return threads; }

void run_tasks(Task *task, const void *job, int64_t count) {
    if (count <= 1 || threads == 1) {
        for (int64_t index = 0; index < count; index++) task(job, index);
        return;
    }
    pthread_mutex_lock(&caller_lock);
    int64_t all_done = tasks_done.value + count, parts = threads;
    current_task = task;
    current_job = job;
    for (int64_t share = 0; share < parts; share++)
        shares[share].range = (uint64_t)(count * (share + 1) / parts) << 32 | (uint64_t)(count * share / parts);
    raise_by(&jobs_begun, 1);
    work(0);
    // Sleeping frees this core for a worker that was preempted in the middle of a task.
    if (!spin_until(&tasks_done, all_done, false)) sleep_until(&tasks_done, all_done);
    pthread_mutex_unlock(&caller_lock);
}
