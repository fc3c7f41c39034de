/* The safetensors format: a length, a JSON header with each tensor's type, shape and place, and then their bytes. */
#pragma once

#include "core/basics.h"
#include "io/file.h"

#include <jansson.h>

/* An array under its name. The data is dense, and need not be aligned. */
typedef struct {
    const char *name;
    wick_shape shape;
    wick_type type;
    const char *foreign_type; /* the file's word for a type that wick lacks, or NULL */
    bytes data;
} tensor;

typedef LIST(tensor) tensor_list;

bool is_safetensors(bytes contents);
/* The tensors point into the contents and the header. The caller frees the list and the header, also on failure. */
wick_status safetensors_parse(bytes contents, tensor_list *tensors, json_t **header);
/* The characters that a language model's tokens stand for, which wick keeps in the metadata; or NULL. */
const char *safetensors_vocabulary(const json_t *header);
/* A tensor is aligned in the file if none before it has a narrower type. The vocabulary may be NULL. */
wick_status safetensors_write(const char *path, const tensor_list *tensors, const char *vocabulary);
