/* A wick_team on MPI. It uses only wick's public API. */
#include "mpi/transport.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool mpi_is_running(void) {
    int started = 0, ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    return started && !ended;
}

const char *mpi_failure(transport *t, int code) {
    int length;
    if (code == MPI_SUCCESS) return NULL;
    return MPI_Error_string(code, t->message, &length) == MPI_SUCCESS ? t->message : "MPI failed";
}

static const char *combine(void *values, int64_t count, wick_type type, wick_combination how, void *user) {
    enum { PIECE = 1 << 28 }; /* MPI counts in an int */
    transport *t = user;
    if (!mpi_is_running()) return "MPI has been finalized";
    MPI_Datatype element = type == WICK_FLOAT32 ? MPI_FLOAT : type == WICK_FLOAT64 ? MPI_DOUBLE : MPI_UINT64_T;
    int code = MPI_SUCCESS;
    for (int64_t done = 0; done < count && code == MPI_SUCCESS; done += PIECE)
        code = MPI_Allreduce(MPI_IN_PLACE, (char *)values + done * (int64_t)wick_type_size(type),
                             (int)(count - done < PIECE ? count - done : PIECE), element,
                             how == WICK_COMBINE_SUM ? MPI_SUM : MPI_MAX, t->communicator);
    return mpi_failure(t, code);
}

static void close_transport(void *user) {
    transport *t = user;
#ifdef WICK_HAS_NCCL
    nccl_close(t);
#endif
    if (mpi_is_running()) MPI_Comm_free(&t->communicator);
    free(t);
}

/* The ranks first make sure that all have their memory, since afterwards they could not tell each other. */
static const char *open_transport(MPI_Comm callers, wick_team *team) {
    MPI_Comm own;
    if (!mpi_is_running()) return "MPI is not running; call MPI_Init first";
    if (callers == MPI_COMM_NULL || MPI_Comm_dup(callers, &own) != MPI_SUCCESS)
        return "the communicator cannot be duplicated";
    MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN);
    transport *t = calloc(1, sizeof *t);
    int all_have_memory = t != NULL;
    if (MPI_Allreduce(MPI_IN_PLACE, &all_have_memory, 1, MPI_INT, MPI_MIN, own) != MPI_SUCCESS || !all_have_memory ||
        !t) {
        MPI_Comm_free(&own);
        free(t);
        return "a rank is out of memory or out of reach";
    }
    t->communicator = own;
    *team = (wick_team){.combine = combine, .close = close_transport, .user = t};
#ifdef WICK_HAS_NCCL
    team->open_gpu = nccl_open;
    team->combine_on_gpu = nccl_combine;
#endif
    MPI_Comm_rank(own, &team->rank);
    MPI_Comm_size(own, &team->size);
    return NULL;
}

wick_status wick_mpi_join(wick_model *model, MPI_Comm communicator) {
    wick_team team = {0};
    team.failure = open_transport(communicator, &team);
    return wick_join_team(model, &team);
}

void wick_mpi_place(MPI_Comm communicator, wick_model_options *options) {
    static _Thread_local char label[24];
    MPI_Comm machine;
    int rank = 0, ranks = 1, gpus = 0;
    if (mpi_is_running() && communicator != MPI_COMM_NULL &&
        MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine) == MPI_SUCCESS) {
        MPI_Comm_rank(machine, &rank);
        MPI_Comm_size(machine, &ranks);
        MPI_Comm_free(&machine);
    }
    if (!options) return;
    bool takes_any = !options->device || !strcmp(options->device, "auto") || !strcmp(options->device, "cuda");
    if (takes_any && !wick_count_gpus(&gpus) && gpus) {
        snprintf(label, sizeof label, "cuda:%d", rank % gpus);
        options->device = label;
    }
    /* Where the launcher has bound the rank to fewer processors than its share, the default is right. */
    cpu_set_t allowed;
    long share = sysconf(_SC_NPROCESSORS_ONLN) / ranks;
    if (!options->threads && !sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) > share)
        options->threads = share < 1 ? 1 : share > 16 ? 16 : (int32_t)share;
}
