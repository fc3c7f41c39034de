/* A text file as a data set. */
#pragma once

#include "io/file.h"
#include "model/data.h"

/* Changes the contents, and gives the model its vocabulary if it has none. */
wick_status append_text(wick_data *data, bytes contents, wick_split split, wick_model *model);
