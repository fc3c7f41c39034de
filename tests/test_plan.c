/* The planner, for GPUs that need not be there. */
#include "support.h"

#undef COUNT_OF
#include "model/model.h"
#include "plan/passes.h"

static bool always(void) { return true; }
static const target hopper = {WICK_BFLOAT16, .fuse = true, .shared_bytes = 227 << 10, .processors = 132,
                              .has_library = always};
static const target small_gpu = {WICK_FLOAT32, .fuse = true, .shared_bytes = 64 << 10, .processors = 20};

static wick_model *mlp(const int64_t *widths, int count) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(widths[0]));
    for (int i = 1; i < count; i++)
        x = wick_dense(g, i > 1 ? (i % 3 ? wick_relu : wick_gelu)(g, x) : x, widths[i], NULL);
    wick_cross_entropy(g, x, wick_labels(g, "y"), NULL);
    wick_model *model;
    OK(wick_model_new(&model, g, &(wick_model_options){"cpu"}));
    wick_graph_free(g);
    return model;
}

/* The model cannot run afterwards. */
static const plan *step_plan(wick_model *model, target t, int64_t samples) {
    compiled *c;
    request r = usual_request(model, samples, 0);
    model->device->target = t;
    parameters_lay_out(model);
    OK(model_plan(model, &r, &c));
    return &c->plan;
}

static void expect_launches(const int64_t *widths, int count, int64_t samples, const char *wanted) {
    wick_model *model = mlp(widths, count);
    char kinds[64] = "";
    FOR_EACH (l, step_plan(model, hopper, samples)->launches) kinds[strlen(kinds)] = "CPLRGSU"[l->kind];
    assert_string_equal(kinds, wanted);
    wick_model_free(model);
}

/* Chain, Product, Library, Gradients, Sum of parts, Update. */
TEST(steps_take_few_launches) {
    expect_launches((int64_t[]){20, 50, 50, 50, 3}, 5, 100, "CG");
    expect_launches((int64_t[]){700, 300, 90, 7}, 4, 64, "PCG");
    expect_launches((int64_t[]){20, 50, 50, 3}, 4, 100000, "CGSU");
    expect_launches((int64_t[]){2048, 2048, 10}, 3, 1024, "CLCGLSU");
}

static bool overlap(int64_t a, int64_t a_bytes, int64_t b, int64_t b_bytes) {
    return a < b + b_bytes && b < a + a_bytes;
}

static int launch_of(const plan *pl, int op_index) {
    int index = 0;
    while (op_index >= pl->launches.items[index].first_op + pl->launches.items[index].op_count) index++;
    return index;
}

static void check_arena(const plan *pl) {
    FOR_EACH (a, pl->program.values) {
        if (!a->stored || a->space != SPACE_ARENA) continue;
        assert_true(a->offset % ARENA_ALIGNMENT == 0 && a->offset + value_bytes(a) <= pl->arena_bytes);
        FOR_EACH (b, pl->program.values) {
            if (b == a || !b->stored || b->space != SPACE_ARENA || b->producer < a->producer) continue;
            if (launch_of(pl, b->producer) <= launch_of(pl, (int)larger(a->last_reader, a->producer)))
                assert_false(overlap(a->offset, value_bytes(a), b->offset, value_bytes(b)));
        }
    }
}

static void check_slots(const plan *pl, const launch *l, const target *t) {
    assert_true(l->shared_bytes + CHAIN_FIXED_BYTES <= t->shared_bytes);
    for (int i = l->first_slot; i < l->first_slot + l->slot_count; i++) {
        const slot *s = &pl->slots.items[i];
        const value *v = value_of(&pl->program, s->value);
        assert_true(s->offset + s->rows * s->row_bytes <= l->shared_bytes);
        if (!s->fetched || !s->early) continue;
        if (v->space == SPACE_ARENA)
            assert_true(launch_of(pl, v->producer) < l - pl->launches.items - 1);
        else
            assert_true(l > pl->launches.items); /* weights are the result of the step before's last launch */
    }
}

TEST(random_plans_keep_within_memory_and_read_nothing_too_early) {
    seed_random(1);
    for (int round = 0; round < 200; round++) {
        int64_t widths[30];
        int count = 2 + (int)random_below(round % 4 ? 5 : 28);
        for (int i = 0; i < count; i++) widths[i] = 1 + random_below((int64_t)4 << random_below(9));
        wick_model *model = mlp(widths, count);
        const target *t = round % 2 ? &hopper : &small_gpu;
        const plan *pl = step_plan(model, *t, 1 + random_below((int64_t)2 << random_below(16)));
        check_arena(pl);
        FOR_EACH (l, pl->launches) check_slots(pl, l, t);
        wick_model_free(model);
    }
}

TEST(memory_is_reused_once_it_is_free) {
    tenancy blocks[] = {{10, 0, 0, 1}, {20, 0, 0, 3}, {5, 0, 2, 2}, {8, 0, 2, 3}, {10, 0, 3, 3}};
    int scratch[5];
    assert_int_equal(pack_tenancies(blocks, 5, scratch), 38);
    assert_true(blocks[1].offset == 10 && blocks[2].offset == 0 && blocks[3].offset == 30 && blocks[4].offset == 0);
}

TEST(a_large_arena_has_no_avoidable_gaps) {
    wick_model *model = mlp((int64_t[]){256, 512, 1024, 256, 2048, 512, 10}, 7);
    const plan *pl = step_plan(model, small_gpu, 4096);
    int64_t most_alive = 0;
    for (int now = 0; now < pl->launches.count; now++) {
        int64_t alive = 0;
        FOR_EACH (v, pl->program.values)
            if (v->stored && v->space == SPACE_ARENA && launch_of(pl, v->producer) <= now &&
                now <= launch_of(pl, (int)larger(v->last_reader, v->producer)))
                alive += value_bytes(v);
        most_alive = larger(most_alive, alive);
    }
    assert_in_range(pl->arena_bytes, most_alive, most_alive + most_alive / 20);
    wick_model_free(model);
}

RUN_TESTS(T(a_large_arena_has_no_avoidable_gaps), T(steps_take_few_launches),
          T(random_plans_keep_within_memory_and_read_nothing_too_early), T(memory_is_reused_once_it_is_free))
