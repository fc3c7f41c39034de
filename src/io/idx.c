/* IDX, the format of MNIST: two zero bytes, a type, a rank, the dimensions and the elements, all big-endian. */
#include "io/arrays.h"

enum { FIRST_CODE = 0x08, LAST_CODE = 0x0e, UNUSED_CODE = 0x0a };

bool is_idx(bytes contents) {
    const char *head = contents.data;
    return contents.size >= 4 && !head[0] && !head[1] && head[2] >= FIRST_CODE && head[2] <= LAST_CODE &&
           head[2] != UNUSED_CODE;
}

wick_status parse_idx(bytes *contents, wick_buffer *array) {
    static const wick_type types[] = {WICK_UINT8, WICK_INT8,    WICK_INT8,   WICK_INT16,
                                      WICK_INT32, WICK_FLOAT32, WICK_FLOAT64};
    const unsigned char *head = (unsigned char *)contents->data;
    size_t rank = head[3];
    if (rank < 1 || rank > WICK_MAX_RANK) return BAD_FILE("it has %zu dimensions, not 1 to %d", rank, WICK_MAX_RANK);
    if (contents->size < 4 + 4 * rank) return BAD_FILE("it is cut off within its header");
    *array = (wick_buffer){.type = types[head[2] - FIRST_CODE], .shape.rank = (int64_t)rank};
    for (size_t i = 0; i < 4 * rank; i++) array->shape.dims[i / 4] = array->shape.dims[i / 4] << 8 | head[4 + i];
    return take_elements(contents, 4 + 4 * rank, true, array);
}
