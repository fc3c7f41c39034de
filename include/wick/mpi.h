/* Training one model on the ranks of an MPI communicator. This is the component wick::mpi, or libwick_mpi.
 * docs/several-gpus.md says which calls all ranks have to make. */
#ifndef WICK_MPI_H
#define WICK_MPI_H

#include <mpi.h>
#include <wick/wick.h>

/* All ranks call this before they make their models. Unless the options name the CPU or one GPU, it gives each rank the
 * GPU of its rank within its machine, starting over if there are fewer. Unless they name the threads, it shares out the
 * machine's processors. The name that it puts in the options lasts until this thread's next call. */
WICK_API void wick_mpi_place(MPI_Comm communicator, wick_model_options *options);

/* All ranks call this, each with its own model; see wick_join_team. wick works on a duplicate of the communicator,
 * which it frees with the model. Free the model before MPI_Finalize. */
WICK_API wick_status wick_mpi_join(wick_model *model, MPI_Comm communicator);

#endif
