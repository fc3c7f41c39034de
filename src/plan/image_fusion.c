/* Fuses what surrounds a convolution into it: a normalisation into its loads; and sums, functions, pooling and the next
 * normalisation's moments into its epilogue. */
#include "plan/passes.h"
#include "plan/piped_conv_tiling.h"

static bool is_map(const op *o, function f) { return o->kind == OP_MAP && o->variant == (int)f; }

/* The op of this kind whose first result only `reader` reads, or NULL. */
static op *sole_source(const program *p, value_id x, const op *reader, op_kind kind) {
    op *source = program_producer(p, x);
    return source && source->kind == kind && source->out[0] == x && is_read_only_by(p, x, reader) ? source : NULL;
}

/* The fused op takes the reader's place, where all its operands are ready. */
static void replace_both(program *p, op *source, op *reader, op fused) {
    int index = (int)(reader - p->ops.items);
    fused.out[0] = reader->out[0];
    source->kind = OP_NONE;
    *reader = fused;
    for (int i = 0; i < OP_OUTPUTS; i++)
        if (fused.out[i]) value_of(p, fused.out[i])->producer = index;
}

/* Moves an addition into the operand `addend` of the later of its sources that can take it. */
static void absorb_addition(program *p, op *add, op_kind kind, int addend) {
    if (!is_map(add, FN_ADD) || value_of(p, add->in[0])->rows != value_of(p, add->in[1])->rows) return;
    int later = value_of(p, add->in[1])->producer > value_of(p, add->in[0])->producer;
    for (int i = 0; i < 2; i++) {
        op *source = sole_source(p, add->in[later ^ i], add, kind);
        if (!source || source->in[addend] || source->window.pool[0]) continue;
        if (kind != OP_ROW_NORM_SLOPE && source->variant != FN_COPY) continue;
        op fused = *source;
        fused.in[addend] = add->in[!(later ^ i)];
        replace_both(p, source, add, fused);
        return;
    }
}

/* Coefficients from running statistics depend on nothing else, so they all go first, into one launch. */
static void hoist_given_coefficients(program *p) {
    op_list old = rewrite_begin(p);
    for (int hoisted = 1; hoisted >= 0; hoisted--)
        FOR_EACH (o, old)
            if ((o->kind == OP_COEFFICIENTS && o->variant == NORM_GIVEN) == hoisted) program_emit(p, *o);
    rewrite_end(p, &old);
}

static bool has_forward_coefficients(const program *p, const op *norm) {
    const op *source = program_producer(p, norm->in[1]);
    return source && source->variant <= NORM_GIVEN;
}

void fuse_norms(program *p) {
    hoist_given_coefficients(p);
    FOR_EACH (o, p->ops) {
        absorb_addition(p, o, OP_NORMALIZE, 2);
        absorb_addition(p, o, OP_ROW_NORM_SLOPE, SLOPE_ADDEND);
        op *norm = o->kind == OP_MAP && !o->in[1] ? sole_source(p, o->in[0], o, OP_NORMALIZE) : NULL;
        if (!norm || norm->variant != FN_COPY) continue;
        op fused = *norm;
        fused.variant = o->variant;
        fused.scalar[0] = o->scalar[0];
        fused.scalar[1] = o->scalar[1];
        replace_both(p, norm, o, fused);
    }
    program_index(p);
}

static bool is_bare(const op *conv) {
    return conv && conv->variant == FN_COPY && !conv->in[CONV_ADDEND] && !conv->in[CONV_COEFFICIENTS] &&
           !conv->window.pool[0];
}

/* With running statistics, a batch norm is only a scale and a shift of the convolution's sums. */
static void fold_norm(program *p, op *norm) {
    op *conv = norm->kind == OP_NORMALIZE && has_forward_coefficients(p, norm)
                   ? sole_source(p, norm->in[0], norm, OP_CONV)
                   : NULL;
    if (!is_bare(conv)) return;
    op fused = *conv;
    fused.in[CONV_COEFFICIENTS] = norm->in[1];
    fused.in[CONV_ADDEND] = norm->in[2];
    fused.variant = norm->variant;
    fused.scalar[0] = norm->scalar[0];
    fused.scalar[1] = norm->scalar[1];
    replace_both(p, conv, norm, fused);
}

static void absorb_pooling(program *p, op *pool, const target *t) {
    op *conv = pool->kind == OP_POOL && pool->variant == POOL_MAX && !pool->transposed
                   ? sole_source(p, pool->in[0], pool, OP_CONV)
                   : NULL;
    if (!is_bare(conv) || conv->transposed) return;
    op fused = *conv;
    for (int i = 0; i < 2; i++) {
        window_axis a = pool->window.axis[i];
        if (a.stride != a.kernel || a.padding || a.small != a.large / a.kernel) return;
        fused.window.pool[i] = a.kernel;
    }
    fused.out[CONV_MOMENTS] =
        value_of(p, pool->out[1])->readers || value_of(p, pool->out[1])->space != SPACE_ARENA ? pool->out[1] : 0;
    if (tile_conv(p, &fused, t).cost < INT64_MAX) replace_both(p, conv, pool, fused);
}

static bool is_ready_before(const program *p, value_id x, const op *o) {
    return value_of(p, value_root(p, x))->producer < o - p->ops.items;
}

static void absorb_moments(program *p, op *moments) {
    if (moments->kind != OP_MOMENTS || moments->index != 1) return;
    value_id measured = moments->in[moments->in[1] != 0];
    op *conv = program_producer(p, measured);
    if (!conv || conv->kind != OP_CONV || conv->out[0] != measured || conv->out[CONV_MOMENTS] ||
        conv->in[CONV_COEFFICIENTS] || conv->window.pool[0])
        return;
    /* A phase's tile can lie wholly outside the image, and would then have no mean. */
    if (!moments->in[1] && conv->transposed) return;
    if (moments->in[1] && !(is_ready_before(p, moments->in[0], conv) && is_ready_before(p, moments->in[2], conv)))
        return;
    conv->in[CONV_NORMALIZED] = moments->in[1] ? moments->in[0] : 0;
    conv->in[CONV_COEFFICIENTS] = moments->in[2];
    conv->out[CONV_MOMENTS] = moments->out[0];
    moments->kind = OP_NONE;
}

static bool is_read_between(const op *first, const op *end, value_id x, const program *p) {
    for (const op *o = first; o < end; o++)
        for (int i = 0; i < OP_INPUTS && o->kind != OP_NONE; i++)
            if (o->in[i] && value_root(p, o->in[i]) == x) return true;
    return false;
}

/* Each block that reads a pixel normalises it anew, which can take longer than a launch that does so once. */
static bool pays_to_normalize(const program *p, const op *conv, const op *fused, const target *t) {
    int64_t together = tile_piped_conv(p, fused, t).cost, apart = tile_piped_conv(p, conv, t).cost,
            launch = 6000 + 3 * value_bytes(value_of(p, conv->in[0])) / (12L * t->processors);
    if (together < INT64_MAX) return together - launch < apart;
    conv_tiling tiling = tile_conv(p, fused, t);
    if (tiling.cost == INT64_MAX || !tiling.covers_source) return false;
    return apart == INT64_MAX || tiling.geometry.chunk >= tiling.geometry.source_channels;
}

/* The convolution normalises its patch, and stores its share of the result for later readers. */
static void absorb_input_norm(program *p, op *conv, const target *t) {
    op *norm = conv->kind == OP_CONV ? program_producer(p, conv->in[0]) : NULL;
    if (!norm || norm->kind != OP_NORMALIZE || norm->index != 1 ||
        (norm->variant != FN_COPY && norm->variant != FN_RELU))
        return;
    if (value_of(p, norm->in[0])->type != t->narrow || (norm->in[2] && value_of(p, norm->in[2])->type != t->narrow))
        return;
    op fused = *conv;
    fused.in[0] = norm->in[0];
    fused.in[CONV_IN_COEFFICIENTS] = norm->in[1];
    fused.in[CONV_IN_ADDEND] = norm->in[2];
    fused.out[CONV_IN_RESULT] = norm->out[0];
    fused.window.in_function = norm->variant;
    if (is_read_between(norm, conv, norm->out[0], p) || is_read_between(&fused, &fused + 1, norm->out[0], p) ||
        !pays_to_normalize(p, conv, &fused, t))
        return;
    *conv = fused;
    norm->kind = OP_NONE;
}

/* After a pooled ReLU, and a dropout of that, a gradient passes only where the result is above 0. The convolution can
 * note that with the maximum's place, and the way back then needs neither op. */
static void absorb_gates(program *p, op *unpool) {
    op *conv = unpool->kind == OP_POOL && unpool->transposed ? program_producer(p, unpool->in[1]) : NULL;
    if (!conv || conv->kind != OP_CONV || conv->variant != FN_RELU || conv->out[1] ||
        !is_read_only_by(p, unpool->in[1], unpool))
        return;
    op *slope = sole_source(p, unpool->in[0], unpool, OP_MAP);
    if (!slope || slope->variant != FN_RELU_SLOPE || slope->in[1] != conv->out[0]) return;
    conv->drop.marks_dead = true;
    unpool->in[0] = slope->in[0];
    slope->kind = OP_NONE;
    op *back = sole_source(p, slope->in[0], slope, OP_DROPOUT), *drop = conv + 1;
    const value *result = value_of(p, conv->out[0]);
    if (!back || back->scalar[1] == 0 || result->readers != 2 || result->space != SPACE_ARENA) return;
    if (drop->kind != OP_DROPOUT || drop->index != back->index || drop->in[0] != conv->out[0]) return;
    conv->drop = (dropping){op_draws(drop), true, drop->scalar[0], drop->scalar[1]};
    conv->out[0] = drop->out[0];
    unpool->in[0] = back->in[0];
    unpool->scalar[0] *= back->scalar[1];
    drop->kind = back->kind = OP_NONE;
}

void fuse_pooled_gates(program *p) {
    FOR_EACH (o, p->ops) absorb_gates(p, o);
    program_index(p);
}

void extend_convolutions(program *p, const target *t) {
    FOR_EACH (o, p->ops) {
        fold_norm(p, o);
        absorb_addition(p, o, OP_CONV, CONV_ADDEND);
        absorb_pooling(p, o, t);
    }
    program_index(p);
}

void fuse_training_norms(program *p, const target *t) {
    FOR_EACH (o, p->ops) absorb_moments(p, o);
    FOR_EACH (o, p->ops) absorb_input_norm(p, o, t);
    program_index(p);
}
