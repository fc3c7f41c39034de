/* The cache of plans, and the way from a call's tensors to a run. */
#include "tensor/call.h"

#include "tensor/builder.h"

#include <stdlib.h>
#include <string.h>

/* Kernels move this many bytes at a time. The library's choice of kernel counts on ARENA_ALIGNMENT. */
enum { KERNEL_ALIGNMENT = 16, NAN_BYTE = 0xff };

typedef struct planned_call {
    signature call;
    uint64_t hash, last_used;
    arithmetic types;
    operand_uses uses;
    uintptr_t alignment; /* of operands that are used in place */
    plan plan;
} planned_call;

static bool has_16_bits(int32_t type) { return type == WICK_FLOAT16 || type == WICK_BFLOAT16; }

/* Tensor cores take factors of one type. Without factors, kernels can still read and write one 16-bit type in place. */
static arithmetic arithmetic_for(const wick_context *context, const signature *call) {
    const operation *o = call->operation;
    unsigned types = 0;
    for (int i = 0; o->operands[i]; i++) {
        const operand_form *form = &call->operands[i];
        if (!form->is_given) continue;
        if (form->type != WICK_FLOAT32 && wick_type_size((wick_type)form->type) > 2)
            return (arithmetic){WICK_FLOAT64, WICK_FLOAT64};
        if (o->factors ? o->factors >> i & 1 : has_16_bits(form->type) && !types) types |= 1u << form->type;
    }
    wick_type narrow = types == 1u << WICK_FLOAT16    ? WICK_FLOAT16
                       : types == 1u << WICK_BFLOAT16 ? WICK_BFLOAT16
                                                      : WICK_FLOAT32;
    return (arithmetic){WICK_FLOAT32, context->has_tensor_cores ? narrow : WICK_FLOAT32};
}

static wick_status plan_call(wick_context *context, planned_call *planned) {
    device *d;
    program p;
    planned->types = arithmetic_for(context, &planned->call);
    TRY(context_device_for(context, planned->types, &d));
    TRY(program_init(&p, planned->types.real));
    builder b = {&planned->call, &p, d, &context->library, &planned->uses};
    wick_status status = planned->call.operation->build(&b);
    /* A layer may keep 16 bits between its ops. Here only the tensors' own types round. */
    FOR_EACH (v, p.values) v->type_is_fixed = true;
    if (!status) status = plan_build(&planned->plan, &p, &d->target);
    if (status && p.failed) status = NO_MEMORY();
    program_free(&p);
    planned->alignment = KERNEL_ALIGNMENT;
    FOR_EACH (l, planned->plan.launches)
        if (!launch_is_own_kernel(l)) planned->alignment = ARENA_ALIGNMENT;
    return status;
}

static void planned_free(planned_call *planned) {
    if (planned) plan_free(&planned->plan);
    free(planned);
}

void forget_calls(wick_context *context) {
    for (int set = 0; set < CACHE_SETS; set++)
        for (int way = 0; way < CACHE_WAYS; way++) planned_free(context->cache[set][way]);
}

static uint64_t hash_words(const void *data, size_t bytes) {
    uint64_t hash = 0, word;
    for (size_t at = 0; at < bytes; at += sizeof word) {
        memcpy(&word, (const char *)data + at, sizeof word);
        hash = ((hash << 5 | hash >> 59) ^ word) * 0x9E3779B97F4A7C15u;
    }
    return hash;
}

static wick_status find_plan(wick_context *context, const signature *call, int operands, planned_call **found) {
    size_t bytes = offsetof(signature, operands) + (size_t)operands * sizeof *call->operands;
    uint64_t hash = hash_words(call, bytes);
    planned_call **set = context->cache[(hash >> 40) % CACHE_SETS], **entry = set, **oldest = set;
    for (; entry < set + CACHE_WAYS && *entry; entry++) {
        *found = *entry;
        if ((*entry)->hash == hash && !memcmp(&(*entry)->call, call, bytes)) return WICK_OK;
        if ((*entry)->last_used < (*oldest)->last_used) oldest = entry;
    }
    if (entry == set + CACHE_WAYS) entry = oldest;
    planned_call *made = calloc(1, sizeof *made);
    if (!made) return NO_MEMORY();
    memcpy(&made->call, call, bytes);
    made->hash = hash;
    wick_status status = plan_call(context, made);
    planned_free(status ? made : *entry);
    if (!status) *found = *entry = made;
    return status;
}

/* An operand that the plan cannot take where it lies goes through scratch. The plan stays the same, and so the bits. */
static bool needs_stand_in(const planned_call *planned, const wick_tensor *const *tensors, int index) {
    const operation *o = planned->call.operation;
    const wick_tensor *own = tensors[index];
    if (planned->uses.in_place >> index & 1 && (uintptr_t)own->data & (planned->alignment - 1)) return true;
    for (int i = o->results; index < o->results && o->operands[i]; i++) {
        const wick_tensor *other = tensors[i];
        if (!other || !tensors_overlap(own, other)) continue;
        if (!o->is_element_wise || own->data != other->data || own->bytes != other->bytes || own->type != other->type)
            return true;
    }
    return false;
}

/* Scratch holds the arena, then the CPU's weights, then the stand-ins. Sets `stand_ins` to a bit for each. */
static wick_status lay_out_spaces(wick_context *context, const planned_call *planned, const wick_tensor *const *tensors,
                                  int operands, char **spaces, unsigned *stand_ins) {
    int64_t weights = round_up(larger(planned->plan.arena_bytes, 1), ARENA_ALIGNMENT);
    int64_t packed = weights + planned->uses.weight_bytes, end = packed + planned->uses.packed_bytes;
    int64_t offsets[MAX_OPERANDS] = {0};
    for (int i = 0; i < operands; i++) {
        if (!tensors[i] || !needs_stand_in(planned, tensors, i)) continue;
        *stand_ins |= 1u << i;
        offsets[i] = end;
        end += round_up(tensors[i]->bytes, ARENA_ALIGNMENT);
    }
    TRY(context_reserve(context, end));
    spaces[SPACE_ARENA] = context->scratch;
    spaces[SPACE_WEIGHTS] = context->scratch + weights;
    spaces[SPACE_PACKED] = context->scratch + packed;
    spaces[SPACE_STATE] = context->state;
    for (int i = 0; i < operands; i++)
        if (tensors[i]) spaces[SPACE_TENSORS + i] = offsets[i] ? context->scratch + offsets[i] : tensors[i]->data;
    device *d = context->device;
    return d->target.guard ? d->calls->fill(d, context->scratch, NAN_BYTE, end) : WICK_OK;
}

static wick_status queue(wick_context *context, planned_call *planned, const wick_tensor *const *tensors,
                         int operands) {
    int results = planned->call.operation->results;
    binding bindings[MAX_TRANSFERS];
    planned->last_used = ++context->calls;
    run_context run = {
        .bindings = bindings, .binding_count = planned->uses.transfer_count, .clock.run = context->calls};
    char **places = run.spaces + SPACE_TENSORS;
    unsigned stand_ins = 0;
    device *d;
    TRY(context_device_for(context, planned->types, &d));
    TRY(lay_out_spaces(context, planned, tensors, operands, run.spaces, &stand_ins));
    for (int i = 0; i < run.binding_count; i++) {
        const transfer *t = &planned->uses.transfers[i];
        bindings[i] = t->buffer;
        bindings[i].data = places[t->operand] + t->offset;
    }
    for (int i = results; i < operands; i++)
        if (stand_ins >> i & 1) TRY(context_copy(context, places[i], tensors[i]->data, tensors[i]->bytes));
    TRY(d->calls->run(d, &planned->plan, &run, 1));
    for (int i = 0; i < results; i++)
        if (stand_ins >> i & 1) TRY(context_copy(context, tensors[i]->data, places[i], tensors[i]->bytes));
    return WICK_OK;
}

static wick_status check_and_queue(const operation *o, const wick_tensor *const *tensors,
                                   const call_settings *settings) {
    signature call;
    wick_context *context = NULL;
    int count = 0;
    for (; o->operands[count]; count++) {
        const wick_tensor *t = tensors[count];
        call.operands[count] = t ? (operand_form){t->shape, (int32_t)t->type, true} : (operand_form){0};
        if (!t && !(o->optional >> count & 1)) return REFUSE("the argument '%s' is NULL", o->operands[count]);
        if (!t) continue;
        if (context && t->context != context)
            return REFUSE("'%s' belongs to another context than the tensors before it", o->operands[count]);
        context = t->context;
        for (int i = 0; count < o->results && i < count; i++)
            if (tensors[i] && tensors_overlap(tensors[i], t))
                return REFUSE("'%s' and '%s' share memory", o->operands[i], o->operands[count]);
    }
    REQUIRE(context);
    call.operation = o;
    call.allows_tf32 = context->allows_tf32;
    call.settings = *settings;
    planned_call *planned;
    TRY(find_plan(context, &call, count, &planned));
    return queue(context, planned, tensors, count);
}

wick_status run_call(const operation *o, const wick_tensor *const *tensors, call_settings settings) {
    wick_status status = check_and_queue(o, tensors, &settings);
    return status ? FAIL_WITHIN(status, "%s", o->name) : WICK_OK;
}
