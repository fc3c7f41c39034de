/* Muon's step from a matrix's momentum to the nearest orthogonal matrix, as ops. */
#pragma once

#include "core/program.h"

typedef struct {
    value_id direction, result; /* of one size; the first serves as scratch */
    int64_t rows;               /* all further axes count as columns */
} muon_matrix;

/* The results are scaled by their shapes, as the learning rate is in PyTorch. */
void emit_orthogonal_directions(program *p, muon_matrix *matrices, int count);
