/* Listing GPUs, limiting memory, and wick's own streams. */
#include "models.h"

#define FIRST_GPU ((wick_model_options){"cuda:0"})

static wick_memory_use memory_use(void) {
    wick_memory_use use;
    OK(wick_get_memory_use(0, &use));
    return use;
}

TEST(gpus_are_described_or_their_absence_is) {
    int count = -1;
    wick_gpu_info info;
    void *stream;
    wick_status status = wick_count_gpus(&count);
    assert_true(status ? status == WICK_DEVICE_ERROR && !count && !on_gpu : count > 0 && wick_has_cuda());
    FAILS(WICK_DEVICE_ERROR, "", wick_get_gpu(count, &info));
    FAILS(WICK_DEVICE_ERROR, "", wick_limit_memory(-1, 1));
    FAILS(WICK_DEVICE_ERROR, "", wick_stream_new(&stream, count, 0));
    wick_stream_free(stream);
    if (!on_gpu) return;
    wick_model *model = model_with(ONE_WEIGHT, FIRST_GPU);
    double rate;
    OK(wick_get_gpu(0, &info));
    OK(wick_measure_copy_rate(model, &rate));
    assert_string_equal(info.name, info_of(model).device_name);
    assert_true(info.major >= 7 && info.warp_size == 32 && info.multiprocessors > 0 && info.max_grid[2] >= 65535);
    assert_true(info.total_bytes > 1 << 30 && rate > 1e7 && rate < info.bytes_per_second);
    wick_model_free(model);
}

TEST(memory_is_counted_and_given_back) {
    if (!on_gpu) skip();
    OK(wick_trim_memory(0));
    wick_memory_use before = memory_use();
    assert_true(before.bytes == 0 && before.peak_bytes == 0);
    wick_model *model = model_with(WIDE_CLASSIFIER, FIRST_GPU);
    batch b = random_batch(model, 100, 2, 0);
    wick_data *host = data_of(&b), *data;
    int64_t models = memory_use().bytes;
    OK(wick_data_upload(&data, host, model));
    assert_true(models > 300 * 150 * 4 && memory_use().bytes == models + 100 * 301 * 4);
    wick_model_free(model);
    wick_data_free(host), wick_data_free(data);
    batch_free(b);
    OK(wick_trim_memory(0));
    wick_memory_use after = memory_use();
    assert_true(after.bytes == 0 && after.pooled_bytes == 0 && after.hits > before.hits &&
                after.misses > before.misses);
}

/* The limit rises until each allocation in turn has failed. */
TEST(a_limit_is_kept_and_a_refusal_changes_nothing) {
    if (!on_gpu) skip();
    wick_model *unlimited = model_with(SMALL_CLASSIFIER, FIRST_GPU), *model = model_with(SMALL_CLASSIFIER, FIRST_GPU);
    batch b = random_batch(model, 20000, 2, 0);
    wick_data *data = data_of(&b);
    wick_fit_options options = {.steps = 3, .validation_share = 0.001, .patience = 1};
    OK(wick_fit(unlimited, data, &options));
    OK(wick_trim_memory(0));
    int64_t start = memory_use().bytes, limit = start;
    wick_status status;
    do {
        assert_true(info_of(model).steps == 0 && limit - start < 20000 * 24); /* it streams, then */
        OK(wick_limit_memory(0, limit += 256));
        status = wick_fit(model, data, &options);
        assert_true(memory_use().peak_bytes <= limit && memory_use().limit_bytes == limit);
    } while (status == WICK_OUT_OF_MEMORY);
    OK(status);
    OK(wick_limit_memory(0, 0));
    assert_true(limit > start + 256 && same_weights(model, unlimited));
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model), wick_model_free(unlimited);
    assert_int_equal(memory_use().bytes, 0);
}

TEST(models_train_alike_on_wicks_streams) {
    if (!on_gpu) skip();
    wick_model *usual = model_with(SMALL_CLASSIFIER, FIRST_GPU), *models[2];
    batch b = random_batch(usual, 16, 2, 0);
    void *streams[2];
    for (int i = 0; i < 2; i++) {
        OK(wick_stream_new(&streams[i], 0, 100 * i));
        models[i] = model_with(SMALL_CLASSIFIER, (wick_model_options){"cuda:0", .stream = streams[i]});
    }
    for (int step = 0; step < 30; step++) OK(wick_step(step % 3 == 2 ? usual : models[step % 3], b.arrays, 2));
    for (int i = 0; i < 2; i++) {
        OK(wick_stream_wait(streams[i]));
        assert_true(same_weights(models[i], usual));
        wick_model_free(models[i]);
        wick_stream_free(streams[i]);
    }
    batch_free(b);
    wick_model_free(usual);
}

RUN_TESTS(T(gpus_are_described_or_their_absence_is), T(memory_is_counted_and_given_back),
          T(a_limit_is_kept_and_a_refusal_changes_nothing), T(models_train_alike_on_wicks_streams))
