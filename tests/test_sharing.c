/* Many threads on one set of weights. */
#include "models.h"

#include <pthread.h>

enum { THREADS = 4, SAMPLES = 9 };

typedef struct {
    wick_model *model;
    wick_buffer inputs;
    float scores[SAMPLES][2];
    wick_status status;
} job;

static wick_status predict_into(wick_model *model, const wick_buffer *inputs, float (*scores)[2]) {
    return wick_predict(model, inputs, 1, &(wick_buffer){NULL, scores, WICK_SHAPE(SAMPLES, 2)}, 1, WICK_RAW);
}

static void *predict_and_free(void *argument) {
    job *j = argument;
    for (int round = 0; round < 20 && !j->status; round++) j->status = predict_into(j->model, &j->inputs, j->scores);
    wick_model_free(j->model);
    return NULL;
}

TEST(sharers_outlive_the_owner_and_predict_on_threads) {
    wick_model *owner = model_of(WIDE_CLASSIFIER, WICK_BF16);
    batch b = random_batch(owner, SAMPLES, 2, 0);
    job jobs[THREADS];
    pthread_t threads[THREADS];
    float wanted[SAMPLES][2];
    OK(wick_step(owner, b.arrays, 2));
    for (int i = 0; i < THREADS; i++) {
        jobs[i] = (job){.inputs = b.arrays[0]};
        OK(wick_model_share(&jobs[i].model, i ? jobs[i - 1].model : owner,
                            &(wick_model_options){.threads = 1, .max_batch = i % 2 ? SAMPLES : 0}));
    }
    OK(predict_into(owner, b.arrays, wanted));
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, predict_and_free, &jobs[i]), 0);
    wick_model_free(owner);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(jobs[i].status, WICK_OK);
        assert_memory_equal(jobs[i].scores, wanted, sizeof wanted);
    }
    batch_free(b);
}

TEST(shared_weights_do_not_change) {
    wick_model *owner = model_of(SMALL_CLASSIFIER, WICK_BF16),
               *other = model_with(SMALL_CLASSIFIER, (wick_model_options){.seed = 1}), *sharer;
    batch b = random_batch(owner, SAMPLES, 2, 0);
    numbers before = all_weights(owner);
    OK(wick_model_share(&sharer, owner, NULL));
    FAILS(WICK_WRONG_ORDER, "until the models that share them", wick_step(owner, b.arrays, 2));
    FAILS(WICK_WRONG_ORDER, "until the models that share them", wick_copy_weights(owner, other));
    FAILS(WICK_WRONG_ORDER, "cannot change the weights", wick_step(sharer, b.arrays, 2));
    FAILS(WICK_WRONG_ORDER, "cannot change the weights",
          wick_write_parameter(sharer, &(wick_buffer){"head.bias", (float[2]){1}, WICK_SHAPE(2)}));
    assert_true(same_and_free(before, all_weights(sharer)));
    wick_model_free(sharer);
    OK(wick_step(owner, b.arrays, 2));
    assert_int_equal(info_of(owner).steps, 1);
    batch_free(b);
    wick_model_free(owner);
    wick_model_free(other);
}

TEST(a_sharer_takes_no_memory_for_weights) {
    if (!on_gpu) skip();
    wick_model *owner = model_of(WIDE_CLASSIFIER, WICK_BF16), *sharer;
    wick_memory_use alone, together;
    OK(wick_get_memory_use(0, &alone));
    OK(wick_model_share(&sharer, owner, NULL));
    OK(wick_get_memory_use(0, &together));
    assert_true(together.bytes - alone.bytes < alone.bytes / 20);
    wick_model_free(sharer);
    wick_model_free(owner);
}

RUN_TESTS(T(sharers_outlive_the_owner_and_predict_on_threads), T(shared_weights_do_not_change),
          T(a_sharer_takes_no_memory_for_weights))
