#include "program.h"
#include "ranks.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Open MPI's launcher sets the first, and MPICH's the second. */
void ranks_start(char **arguments) {
    const char *ranks = getenv("OMPI_COMM_WORLD_SIZE") ? getenv("OMPI_COMM_WORLD_SIZE") : getenv("PMI_SIZE");
    char own[PATH_MAX] = "", twin[PATH_MAX + 8];
    if (!ranks) return;
    if (readlink("/proc/self/exe", own, sizeof own - 1) > 0) {
        snprintf(twin, sizeof twin, "%s-mpi", own);
        execv(twin, arguments);
    }
    if (strcmp(ranks, "1") != 0)
        quit(EXIT_FAILURE, "training on %s ranks needs %s-mpi, which is built where MPI is found: %s", ranks, own,
             strerror(errno));
}

bool ranks_is_first(void) { return true; }

void ranks_place(wick_model_options *options) { (void)options; }

wick_status ranks_join(wick_model *model) {
    (void)model;
    return WICK_OK;
}

void ranks_end(void) {}
