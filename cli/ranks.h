/* wick train under an MPI launcher. The program wick links no MPI, and hands over to its twin wick-mpi, which does. */
#pragma once

#include <wick/wick.h>

/* Comes before anything else is printed or opened. */
void ranks_start(char **arguments);
/* Whether this is the rank that saves and prints. */
bool ranks_is_first(void);
void ranks_place(wick_model_options *options);
wick_status ranks_join(wick_model *model);
void ranks_end(void);
