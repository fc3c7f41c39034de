/* What a rank keeps for its team. */
#pragma once

#include <wick/mpi.h>

typedef struct {
    MPI_Comm communicator; /* wick's own, which returns its errors */
    void *nccl;            /* an ncclComm_t, or NULL */
    char message[MPI_MAX_ERROR_STRING];
} transport;

/* join.c. NULL for success. */
const char *mpi_failure(transport *t, int code);

/* nccl.c. These are a wick_team's functions. */
const char *nccl_open(const char *address, bool *combines_on_gpu, void *user);
const char *nccl_combine(void *values, int64_t count, wick_type type, wick_combination how, void *stream, void *user);
void nccl_close(transport *t);
