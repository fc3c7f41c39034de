/* Several processes, a team's ranks, that train one model together. With MPI, wick/mpi.h is all that you need; this
 * header is for another transport. docs/several-gpus.md says which calls all ranks have to make. */
#ifndef WICK_TEAM_H
#define WICK_TEAM_H

#include <wick/base.h>

#define WICK_MAX_RANKS 4096

typedef enum wick_combination { WICK_COMBINE_SUM, WICK_COMBINE_MAX } wick_combination;

/* Each function is called on all ranks alike, on the thread that uses the model, and returns NULL or the cause of its
 * failure. The types are float32, float64 and uint64. */
typedef struct wick_team {
    int32_t rank, size;
    /* Replaces the values with their sum or maximum over all ranks. Every rank must get the same bits. */
    const char *(*combine)(void *values, int64_t count, wick_type type, wick_combination how, void *user);
    /* Optional, with the next. If the model is on a GPU, it is called once with that GPU's PCI address, and says
     * whether combine_on_gpu will do the work there. Otherwise the values go through pinned host memory. */
    const char *(*open_gpu)(const char *address, bool *combines_on_gpu, void *user);
    /* Queues the same on a cudaStream_t. In both, the GPU's primary context is current. */
    const char *(*combine_on_gpu)(void *values, int64_t count, wick_type type, wick_combination how, void *stream,
                                  void *user);
    /* Optional. Called once, when the model is freed or joining fails, and maybe on one rank alone. */
    void (*close)(void *user);
    void *user;
    const char *failure; /* set, in place of the rest, by a transport that could not start */
} wick_team;

/* All ranks call this, each with its own model of the same graph, precision and optimizers, and all on GPUs or all on
 * CPUs. Every model takes over rank 0's weights, optimizer state, seed and position. A rank that could not make its
 * model passes NULL, and all ranks get an error. */
WICK_API wick_status wick_join_team_sized(wick_model *model, const wick_team *team, size_t size);
static inline wick_status wick_join_team(wick_model *model, const wick_team *team) {
    return wick_join_team_sized(model, team, sizeof *team);
}

/* For work that not all ranks do, such as saving: all ranks call this, and all get the first failure among their
 * statuses, with its message. Without a team it returns `status`. */
WICK_API wick_status wick_share_status(wick_model *model, wick_status status);

#endif
