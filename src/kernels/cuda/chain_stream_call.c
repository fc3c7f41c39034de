/* The stages in which a chain's weights pass through its shared memory. */
#include "kernels/cuda/calls.h"

static void add_stages(const call_source *from, const op *o, chain_args *args) {
    const value *weights = value_in(from, o->in[1]);
    int64_t element = (int64_t)wick_type_size(weights->type), step = STREAM_INNER_BYTES / element,
            inner = value_in(from, o->in[0])->cols;
    int64_t height = o->transposed ? STREAM_COLS : step, width = o->transposed ? step : STREAM_COLS;
    args->streams_early &= plan_can_read_early(from->plan, from->launch, o->in[1]);
    for (int64_t first = 0; first < value_in(from, o->out[0])->cols; first += STREAM_COLS)
        for (int64_t k = 0; k < inner; k += step) {
            int64_t row = o->transposed ? first : k, col = o->transposed ? k : first;
            args->stages[args->stage_count++] = (stream_stage){
                address_of(from, o->in[1]) + row * value_row_bytes(weights) + col * element,
                (int32_t)value_row_bytes(weights), (uint16_t)(smaller(width, weights->cols - col) * element),
                (uint8_t)smaller(height, weights->rows - row), (uint8_t)__builtin_ctzll(width * element / 16)};
        }
}

void describe_stream(const call_source *from, chain_args *args) {
    args->stream_stages = from->launch->stream_stages;
    args->stream_offset = from->launch->stream_offset;
    args->stage_count = 0;
    args->streams_early = true;
    chain_step *step = args->steps;
    FOR_OPS (o, from->plan, from->launch) {
        if (!args->stream_stages || o->kind != OP_PRODUCT) continue;
        while (step->kind != OP_PRODUCT) step++;
        step++->index = args->stage_count;
        add_stages(from, o, args);
    }
}
