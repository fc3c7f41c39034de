/* Statuses, shapes and buffers. */
#ifndef WICK_BASE_H
#define WICK_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define WICK_API extern "C" __attribute__((visibility("default")))
#else
#define WICK_API extern __attribute__((visibility("default")))
#endif

/* A function that takes a struct which may grow is an inline wrapper. It passes the struct's size to an exported
 * function of the same name ending in _sized, so that a program keeps running on a later library. Bindings for other
 * languages call the _sized form. */

typedef struct wick_graph wick_graph;
typedef struct wick_model wick_model;
typedef struct wick_data wick_data;

typedef enum wick_status {
    WICK_OK,
    WICK_BAD_ARGUMENT,  /* a wrong value, name or shape, in a call, a graph or a model description */
    WICK_OUT_OF_MEMORY, /* on the host or on the device */
    WICK_FILE_ERROR,    /* the system could not read or write a file */
    WICK_BAD_FILE,      /* a file is cut off, damaged or of another kind */
    WICK_DEVICE_ERROR,  /* the GPU is absent or its driver failed */
    WICK_BAD_LABEL,     /* a label was out of range; that step's update was skipped */
    WICK_NOT_FINITE,    /* a loss or gradient was Inf or NaN; that step's update was skipped */
    WICK_WRONG_ORDER,   /* a call needs another before it, as backward needs forward */
    WICK_CHECK_FAILED,  /* a gradient check or a memory check found a mismatch */
    WICK_NO_SPLIT,      /* a data set does not have the split that was asked for */
    WICK_TEAM_ERROR     /* the ranks that train a model together could not exchange data */
} wick_status;

/* The message of the calling thread's latest failure. It stays valid until that thread's next call. */
WICK_API const char *wick_error(void);

/* The library's version, as "major.minor.patch". */
WICK_API const char *wick_version(void);

#define WICK_MAX_RANK 6

/* A dimension of an input that may change from call to call, such as a sequence's length. */
#define WICK_VARIABLE (-1)

typedef struct wick_shape {
    int64_t rank;
    int64_t dims[WICK_MAX_RANK];
} wick_shape;

/* WICK_SHAPE(28, 28, 1) is a wick_shape, in C and in C++. */
#ifdef __cplusplus
extern "C++" {
template <class... Dims> inline wick_shape wick_make_shape(Dims... dims) {
    return wick_shape{sizeof...(dims), {static_cast<int64_t>(dims)...}};
}
}
#define WICK_SHAPE(...) wick_make_shape(__VA_ARGS__)
#else
#define WICK_SHAPE(...) ((wick_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#endif

/* The type of a buffer's elements, in the machine's byte order. */
typedef enum wick_type {
    WICK_FLOAT32,
    WICK_FLOAT64,
    WICK_FLOAT16,
    WICK_BFLOAT16,
    WICK_UINT8,
    WICK_INT8,
    WICK_UINT16,
    WICK_INT16,
    WICK_UINT32,
    WICK_INT32,
    WICK_UINT64,
    WICK_INT64
} wick_type;

/* The bytes in one element, or 0 for a value that is no wick_type. */
WICK_API size_t wick_type_size(wick_type type);

typedef enum wick_memory { WICK_HOST, WICK_DEVICE } wick_memory;

/* Your array, bound to one of a model's inputs or outputs. wick converts between its type and the model's.
 *
 * A host buffer may be reused, or read, as soon as the call returns. A device buffer is read and written in the order
 * of the model's stream. A sample's shape must be the node's, except that dimensions of 1 do not count and that a flat
 * sample fits any shape of its size. Images are (batch, height, width, channels). */
typedef struct wick_buffer {
    const char *name;   /* the node; NULL: the model's input or output at this buffer's position in the list */
    const void *data;   /* written to when the buffer is an output */
    wick_shape shape;   /* the batch, then one sample's dimensions */
    wick_type type;     /* default: float32 */
    wick_memory memory; /* default: the host's */
    int64_t row_stride; /* elements from one sample to the next; default: no gap. Inputs may overlap */
} wick_buffer;

#endif
