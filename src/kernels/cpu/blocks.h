/* Moves, adds up and checks blocks of matrices. */
#pragma once

#include "kernels/cpu/variant.h"

#define copy_block VARIANT(copy_block)
#define add_block_at VARIANT(add_block_at)
#define clear_block VARIANT(clear_block)
#define transpose_block VARIANT(transpose_block)
#define check_block VARIANT(check_block)
#define add_column_sums VARIANT(add_column_sums)
#define store_sums VARIANT(store_sums)

/* The result gives the size. */
void copy_block(matrix from, matrix to);
void add_block_at(const matrix *from, const matrix *to);
FORMULA void add_block(matrix from, matrix to) { add_block_at(BY_ADDRESS(from), BY_ADDRESS(to)); }
void clear_block(matrix to);
void transpose_block(matrix from, matrix to);
/* Raises the alarm at Inf or NaN. */
void check_block(const cpu_launch *work, matrix m);
void add_column_sums(matrix in, double *totals);
/* Checks them too. */
void store_sums(const cpu_launch *work, const double *totals, real *sums, int64_t count);
