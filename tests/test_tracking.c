/* Writing gradients, and copying and tracking weights between models. */
#include "models.h"

#define IMAGE_CLASSIFIER \
    JSON({"input" : [ 4, 4, 3 ], "layers" : [ {"type" : "conv2d", "filters" : 5, "kernel" : 3}, {"type" : "batchnorm"}, \
          {"type" : "flatten"}, {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy"})
#define DEEP_CLASSIFIER \
    JSON({"input" : [3], "loss" : "cross_entropy", "layers" : [ \
          {"type" : "repeat", "times" : 18, "layers" : [ {"type" : "dense", "units" : 2} ]} ]})

TEST(a_written_gradient_is_added_to_and_applied) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(ONE_WEIGHT, precision);
        wick_buffer gradient = {"dense_1.weight", (float[]){3}, WICK_SHAPE(1, 1)};
        wick_buffer pair[] = {{.data = (float[]){1}, .shape = WICK_SHAPE(1)},
                              {.data = (float[]){2}, .shape = WICK_SHAPE(1)}};
        OK(wick_set_optimizer(model, NULL, wick_sgd(0.5, 0)));
        OK(wick_write_gradient(model, &gradient));
        OK(wick_forward(model, WICK_TRAIN, pair, 2, NULL, 0));
        OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0)); /* adds -4 */
        OK(wick_update(model, NULL));
        numbers first = all_weights(model);
        NEAR(first.at[0], 0.5, 0);
        gradient.data = (float[]){INFINITY};
        OK(wick_write_gradient(model, &gradient));
        wick_status status = wick_update(model, NULL);
        SKIPS_UPDATE(precision, "step 2", status ? status : wick_sync(model));
        assert_true(same_and_free(first, all_weights(model)));
        wick_model_free(model);
    }
    wick_model *model = model_of(IMAGE_CLASSIFIER, WICK_F32);
    REFUSED("is not trained",
            wick_write_gradient(model, &(wick_buffer){"batchnorm_1.running_mean", (float[5]){0}, WICK_SHAPE(5)}));
    wick_model_free(model);
}

/* A twin that is given the same weights one by one must go on alike, which also tests packed forms and padding. */
static void check_tracking(const char *json, wick_model_options source, wick_model_options destination, double share) {
    source.seed = 1;
    wick_model *from = model_with(json, source), *to = model_with(json, destination),
               *twin = model_with(json, destination);
    batch b = random_batch(from, 6, 2, 0);
    OK(wick_step(from, b.arrays, 2));
    numbers wanted = all_weights(to), leading = all_weights(from);
    OK(share == 1 ? wick_copy_weights(to, from) : wick_track_weights(to, from, share));
    numbers got = all_weights(to);
    bool is_exact = destination.precision == WICK_F64;
    for (int i = 0; i < got.count; i++)
        if (share == 1)
            NEAR(got.at[i], is_exact ? leading.at[i] : (float)leading.at[i], 0);
        else
            NEAR(got.at[i], wanted.at[i] + share * (leading.at[i] - wanted.at[i]), is_exact ? 1e-15 : 2e-7);
    assert_true(same_and_free(leading, all_weights(from)));
    set_all_weights(twin, got);
    OK(wick_step(to, b.arrays, 2));
    OK(wick_step(twin, b.arrays, 2));
    assert_true(same_weights(to, twin));
    free(wanted.at), free(got.at);
    batch_free(b);
    wick_model_free(from), wick_model_free(to), wick_model_free(twin);
}

TEST(weights_move_between_devices_and_precisions) {
    const wick_model_options cpu = {"cpu"}, wide = {.precision = WICK_F64}, guarded = {.debug = WICK_GUARD_MEMORY};
    for (int copies = 0; copies < 2; copies++) {
        double share = copies ? 1 : 0.25;
        FOR_PRECISIONS (precision) {
            wick_model_options own = {.precision = precision};
            check_tracking(IMAGE_CLASSIFIER, own, own, share);
            check_tracking(SMALL_CLASSIFIER, cpu, own, share);
            check_tracking(SMALL_CLASSIFIER, own, cpu, share);
            check_tracking(SMALL_CLASSIFIER, wide, own, share);
            check_tracking(SMALL_CLASSIFIER, own, (wick_model_options){.precision = precision, .debug = WICK_NO_FUSION},
                           share);
        }
        check_tracking(WIDE_CLASSIFIER, cpu, (wick_model_options){.precision = WICK_BF16}, share);
        check_tracking(DEEP_CLASSIFIER, wide, guarded, share);
    }
}

TEST(a_copy_is_in_order_with_both_models_work) {
    wick_model *from = model_of(SMALL_CLASSIFIER, WICK_BF16), *to = model_of(SMALL_CLASSIFIER, WICK_BF16),
               *patient_from = model_of(SMALL_CLASSIFIER, WICK_BF16),
               *patient_to = model_of(SMALL_CLASSIFIER, WICK_BF16);
    bool is_fast = on_gpu && !on_emulator;
    batch b = random_batch(from, is_fast ? 200000 : 8, 2, 0);
    wick_data *host = data_of(&b), *data;
    OK(wick_data_upload(&data, host, from));
    const wick_buffer *arrays = wick_data_arrays(data, NULL);
    for (int waits = 0; waits < 2; waits++)
        for (int round = 0; round < (is_fast ? 100 : 4); round++) {
            wick_model *leader = waits ? patient_from : from, *follower = waits ? patient_to : to;
            for (int step = 0; step < 3; step++) OK(wick_step(round % 2 ? follower : leader, arrays, 2));
            if (waits) OK(wick_sync(leader));
            OK(wick_track_weights(follower, leader, 0.5));
            if (waits) OK(wick_sync(follower));
        }
    assert_true(same_weights(to, patient_to));
    wick_data_free(host), wick_data_free(data);
    batch_free(b);
    wick_model_free(from), wick_model_free(to), wick_model_free(patient_from), wick_model_free(patient_to);
}

TEST(names_and_shapes_must_match) {
    wick_model *whole = model_with(SMALL_CLASSIFIER, (wick_model_options){.seed = 1}),
               *other = model_of(ONE_WEIGHT, WICK_F32);
    wick_model *head =
        model_of(JSON({"input" : [20], "layers" : [ {"type" : "dense", "units" : 2, "name" : "head"} ]}), WICK_F32);
    wick_model *turned =
        model_of(JSON({"input" : [2], "layers" : [ {"type" : "dense", "units" : 20, "name" : "head"} ]}), WICK_F32);
    numbers before = all_weights(whole);
    REFUSED("no parameter 'body.weight', and the destination no 'dense_1.weight'", wick_copy_weights(whole, other));
    REFUSED("'head.weight' is [20, 2] in the source, but [2, 20]", wick_copy_weights(whole, turned));
    REFUSED("not from 0 to 1", wick_track_weights(whole, head, NAN));
    REFUSED("NULL", wick_copy_weights(whole, NULL));
    OK(wick_copy_weights(whole, whole));
    assert_true(same_and_free(before, all_weights(whole)));
    before = all_weights(whole);
    numbers part = all_weights(head);
    memcpy(before.at + before.count - part.count, part.at, (size_t)part.count * sizeof *part.at);
    OK(wick_copy_weights(whole, head));
    OK(wick_copy_weights(head, whole));
    assert_true(same_and_free(before, all_weights(whole)) && same_and_free(part, all_weights(head)));
    wick_model_free(whole), wick_model_free(other), wick_model_free(head), wick_model_free(turned);
}

RUN_TESTS(T(a_written_gradient_is_added_to_and_applied), T(weights_move_between_devices_and_precisions),
          T(a_copy_is_in_order_with_both_models_work), T(names_and_shapes_must_match))
