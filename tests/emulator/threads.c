/* A block's threads, as coroutines. */
#include "emulator.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024, STACK_BYTES = 64 << 10, MAX_COPIES = 1024, SHARED_GUARD = 1024 };

emulated_index threadIdx, blockIdx, blockDim, gridDim;
_Alignas(128) char shared_memory[EMULATED_SHARED_BYTES + SHARED_GUARD];

typedef struct {
    _Alignas(64) char bytes[EMULATED_ARGUMENT_BYTES];
} argument_block;

typedef struct {
    char *to;
    const char *from;
    int bytes, size, group;
} pending_copy;

typedef struct gate {
    uint8_t count, missing, parity;
    int32_t bytes;
} gate_state;

typedef struct {
    void *stack_pointer;
    enum { READY, AT_GATE, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE } state;
    const struct gate *gate;
    int parity;
    unsigned barrier_count;
    int exchanges, groups, copy_count;
    pending_copy copies[MAX_COPIES];
    _Alignas(16) char stack[STACK_BYTES];
} thread;

static thread threads[MAX_THREADS];
static void *scheduler;
static void (*current_kernel)(argument_block); /* any struct of more than 16 bytes is passed alike */
static argument_block current_arguments;
static bool all_true, were_all_true;
static lane_words exchanged[MAX_THREADS / 32][2][32];

/* Saves the callee-saved registers and the stack, and resumes another. swapcontext would make a system call. */
void switch_stacks(void **from, void *to);
__asm__(".text\nswitch_stacks:\n push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        " mov %rsp, (%rdi); mov %rsi, %rsp\n pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

void emulate_check(int condition, const char *fault) {
    if (condition) return;
    fprintf(stderr, "emulator: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, fault);
    abort();
}

static void pause_thread(int state) {
    threads[threadIdx.x].state = state;
    switch_stacks(&threads[threadIdx.x].stack_pointer, scheduler);
}

static void thread_main(void) {
    current_kernel(current_arguments);
    pause_thread(DONE);
}

void emulate_gate(uint64_t *gate, int count) { *(gate_state *)gate = (gate_state){(uint8_t)count, (uint8_t)count}; }

void emulate_arrival(uint64_t *gate, int arrivals, int bytes) {
    gate_state *g = (gate_state *)gate;
    emulate_check(g->missing >= arrivals, "too many arrive at a gate");
    g->missing -= (uint8_t)arrivals;
    g->bytes += bytes;
    if (!g->missing && !g->bytes) *g = (gate_state){g->count, g->count, !g->parity};
}

void emulate_wait_at(const uint64_t *gate, int parity) {
    thread *t = &threads[threadIdx.x];
    t->gate = (const gate_state *)gate;
    t->parity = parity;
    if (t->gate->parity == parity) pause_thread(AT_GATE);
}

int emulate_barrier(unsigned count, int condition) {
    threads[threadIdx.x].barrier_count = count;
    all_true &= condition != 0;
    pause_thread(AT_BLOCK_BARRIER);
    return were_all_true;
}

const lane_words *emulate_exchange(const void *mine, size_t bytes) {
    lane_words *round = exchanged[threadIdx.x / 32][threads[threadIdx.x].exchanges++ % 2];
    memcpy(round[threadIdx.x % 32], mine, bytes);
    pause_thread(AT_WARP_BARRIER);
    return round;
}

void emulate_copy(char *to, const char *from, int bytes, int size) {
    thread *t = &threads[threadIdx.x];
    emulate_check(((uintptr_t)to | (uintptr_t)from) % (size_t)size == 0 && bytes >= 0 && bytes <= size,
                  "a copy is misaligned");
    emulate_check(t->copy_count < MAX_COPIES, "too many copies are pending");
    memset(to, 0xff, (size_t)size);
    t->copies[t->copy_count++] = (pending_copy){to, from, bytes, size, t->groups};
}

void emulate_commit(void) { threads[threadIdx.x].groups++; }

void emulate_wait(int still_pending) {
    thread *t = &threads[threadIdx.x];
    int kept = 0;
    for (const pending_copy *c = t->copies; c < t->copies + t->copy_count; c++) {
        if (c->group < t->groups - still_pending)
            memcpy(memset(c->to, 0, (size_t)c->size), c->from, (size_t)c->bytes);
        else
            t->copies[kept++] = *c;
    }
    t->copy_count = kept;
}

/* Runs a warp as far as it can go alone, which is the worst order for a missing barrier. False if it is stuck. */
static bool run_warp(unsigned first, unsigned count) {
    for (bool has_moved = false;;) {
        unsigned exchanging = 0;
        for (threadIdx.x = first; threadIdx.x < first + count; threadIdx.x++) {
            thread *t = &threads[threadIdx.x];
            if (t->state == READY || (t->state == AT_GATE && t->gate->parity != t->parity)) {
                switch_stacks(&scheduler, t->stack_pointer);
                has_moved = true;
            }
            exchanging += t->state == AT_WARP_BARRIER;
        }
        if (exchanging < 32) return has_moved;
        for (thread *t = threads + first; t < threads + first + count; t++) t->state = READY;
    }
}

/* Once no warp can move. False if all threads have ended. */
static bool open_barrier(void) {
    unsigned count = blockDim.x, waiting = 0;
    for (const thread *t = threads; t < threads + blockDim.x; t++)
        if (t->state == AT_BLOCK_BARRIER && t->barrier_count < count) count = t->barrier_count;
    for (thread *t = threads; t < threads + count; t++) {
        waiting += t->state == AT_BLOCK_BARRIER;
        emulate_check(t->state >= AT_BLOCK_BARRIER, "a thread waits for ever, at a gate or for the rest of its warp");
        if (t->state == AT_BLOCK_BARRIER) t->state = READY;
    }
    were_all_true = all_true;
    all_true = true;
    return waiting;
}

static void run_block(bool backwards) {
    for (thread *t = threads; t < threads + blockDim.x; t++) {
        void (**top)(void) = (void (**)(void))(t->stack + STACK_BYTES);
        top[-2] = thread_main;
        t->stack_pointer = top - 8;
        t->state = READY;
        t->exchanges = t->groups = t->copy_count = 0;
    }
    unsigned warps = (blockDim.x + 31) / 32;
    all_true = true;
    for (bool has_moved = true; has_moved || open_barrier();) {
        has_moved = false;
        for (unsigned i = 0; i < warps; i++) {
            unsigned first = (backwards ? warps - 1 - i : i) * 32;
            has_moved |= run_warp(first, blockDim.x - first < 32 ? blockDim.x - first : 32);
        }
    }
}

void emulate_launch(const void *kernel, unsigned blocks, unsigned threads_per_block, unsigned shared_bytes,
                    const void *arguments) {
    static unsigned launches;
    emulate_check(blocks && threads_per_block <= MAX_THREADS && shared_bytes <= EMULATED_SHARED_BYTES,
                  "the launch is impossible");
    memcpy(&current_kernel, &kernel, sizeof kernel);
    memcpy(&current_arguments, arguments, sizeof current_arguments);
    gridDim = (emulated_index){blocks, 1, 1};
    blockDim = (emulated_index){threads_per_block, 1, 1};
    launches++;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(shared_memory, 0xff, shared_bytes + SHARED_GUARD);
        run_block((blockIdx.x + launches / 3) % 2);
        for (unsigned i = 0; i < SHARED_GUARD; i++)
            emulate_check(shared_memory[shared_bytes + i] == (char)0xff, "a write beyond shared memory");
    }
}
