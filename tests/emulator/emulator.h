/* Runs CUDA kernels on a CPU, to test their logic where there is no GPU. Blocks run one after another, and a block's
 * threads take turns at barriers. It shows wrong indices, missing waits for copies, most missing barriers, and reads
 * of shared memory that nothing wrote. It says nothing about speed, or about races between blocks or kernels. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { EMULATED_ARGUMENT_BYTES = 10240, EMULATED_SHARED_BYTES = 227 << 10 };

typedef struct {
    unsigned x, y, z;
} emulated_index;

extern emulated_index threadIdx, blockIdx, blockDim, gridDim;
extern char shared_memory[];

void emulate_launch(const void *kernel, unsigned blocks, unsigned threads, unsigned shared_bytes,
                    const void *arguments);

/* Waits for those of the block's first threads that have not ended, and returns whether each passed true. */
int emulate_barrier(unsigned count, int condition);

/* A gate opens when all have arrived and no bytes are outstanding. */
void emulate_gate(uint64_t *gate, int count);
void emulate_arrival(uint64_t *gate, int arrivals, int bytes);
void emulate_wait_at(const uint64_t *gate, int parity);

/* What stands in a tensor map. */
typedef struct {
    const char *data;
    int64_t sizes[4], strides[3]; /* the first size is in bytes, and so is the box's */
    int box[4], element, swizzle; /* 16: none */
} emulated_map;

enum { EXCHANGE_WORDS = 8 };
typedef uint32_t lane_words[EXCHANGE_WORDS];
/* Waits for the warp, and returns what each of its lanes passed. */
const lane_words *emulate_exchange(const void *mine, size_t bytes);

/* A copy happens only when it is waited for. It is filled up to `size` with zeros. */
void emulate_copy(char *to, const char *from, int bytes, int size);
void emulate_commit(void);
void emulate_wait(int still_pending);

/* Ends the test with a message. */
void emulate_check(int condition, const char *fault);

#ifdef __cplusplus
}
#endif
