/* Gives values their places in the arena. Those whose lives do not overlap share memory. */
#include "plan/passes.h"

#include <stdlib.h>
#include <string.h>

int64_t pack_tenancies(tenancy *blocks, int count, int *scratch) {
    int *live = scratch, live_count = 0; /* in the order of their offsets */
    int64_t total = 0;
    for (int next = 0; next < count; next++) {
        tenancy *block = &blocks[next];
        int kept = 0, place = 0;
        for (int i = 0; i < live_count; i++)
            if (blocks[live[i]].last >= block->first) live[kept++] = live[i];
        for (block->offset = 0; place < kept && blocks[live[place]].offset < block->offset + block->bytes; place++)
            block->offset = blocks[live[place]].offset + blocks[live[place]].bytes;
        memmove(live + place + 1, live + place, (size_t)(kept - place) * sizeof *live);
        live[place] = next;
        live_count = kept + 1;
        total = larger(total, block->offset + block->bytes);
    }
    return total;
}

static int larger_first(const void *a, const void *b) {
    const tenancy *x = *(tenancy *const *)a, *y = *(tenancy *const *)b;
    return x->bytes != y->bytes ? (x->bytes > y->bytes ? -1 : 1) : (x > y) - (x < y);
}

/* Small blocks then fill the gaps between large ones, in place of leaving gaps that no large one fits. */
static int64_t pack_largest_first(tenancy *blocks, int count, tenancy **placed) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) placed[i] = &blocks[i];
    qsort(placed, (size_t)count, sizeof(tenancy *), larger_first);
    for (int next = 0; next < count; next++) { /* those before it are in the order of their offsets */
        tenancy *block = placed[next];
        block->offset = 0;
        for (int i = 0; i < next && placed[i]->offset < block->offset + block->bytes; i++)
            if (placed[i]->first <= block->last && block->first <= placed[i]->last)
                block->offset = larger(block->offset, placed[i]->offset + placed[i]->bytes);
        int place = next;
        for (; place && placed[place - 1]->offset > block->offset; place--) placed[place] = placed[place - 1];
        placed[place] = block;
        total = larger(total, block->offset + block->bytes);
    }
    return total;
}

/* The second way takes quadratic time, so it is tried only where there is something to gain. Returns -1 without
 * memory. */
static int64_t pack_arena(tenancy *blocks, int count, int *scratch) {
    enum { WORTH_PACKING_BYTES = 1 << 20, MOST_BLOCKS = 4096 };
    int64_t bytes = pack_tenancies(blocks, count, scratch);
    if (bytes < WORTH_PACKING_BYTES || count < 3 || count > MOST_BLOCKS) return bytes;
    tenancy **placed = malloc((size_t)count * sizeof(tenancy *));
    int64_t tighter = placed ? pack_largest_first(blocks, count, placed) : -1;
    free(placed);
    return tighter < bytes ? tighter : pack_tenancies(blocks, count, scratch);
}

/* What never leaves a launch on the GPU stays in shared memory or registers. */
static bool needs_memory(const plan *pl, const launch *l, value_id x, const target *t) {
    const value *v = value_of(&pl->program, x);
    if (v->space != SPACE_ARENA || v->last_reader >= l->first_op + l->op_count || !target_is_gpu(t)) return true;
    if (l->kind == LAUNCH_PRODUCT) return v->producer == l->first_op + l->op_count - 1;
    if (l->kind == LAUNCH_TALL_CHAIN) return v->readers != 1 || pl->program.ops.items[v->last_reader].in[0] != x;
    return !l->slot_count && l->kind != LAUNCH_GRADIENTS && l->kind != LAUNCH_NARROW_MLP;
}

static int collect_tenancies(plan *pl, const target *t, const int *launch_of, tenancy *blocks, value_id *owners) {
    int count = 0;
    FOR_EACH (l, pl->launches)
        FOR_OPS (o, pl, l)
            for (int i = 0; i < OP_OUTPUTS; i++) {
                value *v = value_of(&pl->program, o->out[i]);
                if (!o->out[i] || !(v->stored = needs_memory(pl, l, o->out[i], t)) || v->space != SPACE_ARENA) continue;
                int first = (int)(l - pl->launches.items), last = v->readers ? launch_of[v->last_reader] : first;
                owners[count] = o->out[i];
                blocks[count++] = (tenancy){round_up(value_bytes(v), ARENA_ALIGNMENT) + (t->guard ? GUARD_BYTES : 0), 0,
                                            first, t->guard ? INT32_MAX : last};
            }
    return count;
}

wick_status place_values(plan *pl, const target *t) {
    program *p = &pl->program;
    size_t values = (size_t)p->values.count;
    tenancy *blocks = malloc(values * sizeof *blocks);
    int *numbers = calloc(2 * values + (size_t)p->ops.count, sizeof *numbers);
    bool placed = blocks && numbers;
    if (placed) {
        int *owners = numbers, *scratch = numbers + values, *launch_of = scratch + values;
        FOR_EACH (l, pl->launches)
            for (int i = 0; i < l->op_count; i++) launch_of[l->first_op + i] = (int)(l - pl->launches.items);
        int count = collect_tenancies(pl, t, launch_of, blocks, owners);
        int64_t start = t->guard ? GUARD_BYTES : 0, bytes = pack_arena(blocks, count, scratch);
        placed = bytes >= 0;
        pl->arena_bytes = start + bytes;
        for (int i = 0; i < count; i++) value_of(p, owners[i])->offset = start + blocks[i].offset;
        FOR_EACH (v, p->values) {
            if (!v->base) continue;
            v->space = value_of(p, v->base)->space;
            v->offset = value_of(p, v->base)->offset;
        }
    }
    free(blocks);
    free(numbers);
    return placed ? WICK_OK : NO_MEMORY();
}
