// wick inside a CUDA program. It also shows the API's form in C++.
#include <atomic>
#include <cuda_runtime.h>
#include <thread>

#include "models.h"

#define CUDA_OK(call) assert_int_equal(call, cudaSuccess)

static wick_model *classifier(int64_t width, cudaStream_t stream = nullptr) {
    wick_graph *g = wick_graph_new();
    wick_dense_options head = {};
    head.name = "head";
    wick_node x = wick_input(g, "image", WICK_SHAPE(width));
    x = wick_dense(g, wick_relu(g, wick_dense(g, x, width, nullptr)), 2, &head);
    wick_cross_entropy(g, x, wick_labels(g, "digit"), nullptr);
    wick_model_options options = {};
    options.precision = WICK_BF16;
    options.stream = stream;
    wick_model *model;
    OK(wick_model_new(&model, g, &options));
    wick_graph_free(g);
    return model;
}

// A batch on the host, and a copy on the device that starts one float past each allocation's start.
struct TwoBatches {
    batch host, device;
    TwoBatches(const wick_model *model, int64_t samples) : host(random_batch(model, samples, 2, 0)), device(host) {
        for (int i = 0; i < 2; i++) {
            float *memory;
            CUDA_OK(cudaMalloc(&memory, (size_of(host.arrays[i].shape) + 1) * sizeof(float)));
            device.arrays[i].data = memory + 1;
            device.arrays[i].memory = WICK_DEVICE;
        }
        upload();
    }
    float *on_device(int i) const { return (float *)device.arrays[i].data; }
    void upload() const {
        for (int i = 0; i < 2; i++)
            CUDA_OK(cudaMemcpy(on_device(i), host.arrays[i].data, size_of(host.arrays[i].shape) * sizeof(float),
                               cudaMemcpyDefault));
        CUDA_OK(cudaDeviceSynchronize());
    }
    ~TwoBatches() {
        for (int i = 0; i < 2; i++) cudaFree(on_device(i) - 1);
        batch_free(host);
    }
};

TEST(unaligned_device_buffers_give_what_host_buffers_give) {
    wick_model *a = classifier(64), *b = classifier(64);
    TwoBatches batches(a, 33);
    OK(wick_step(a, batches.host.arrays, 2));
    OK(wick_step(b, batches.device.arrays, 2));
    assert_true(same_weights(a, b));

    ((float *)batches.host.arrays[1].data)[5] = 2;
    batches.upload();
    OK(wick_step(b, batches.device.arrays, 2));
    FAILS(WICK_BAD_LABEL, "step 2: label 2 in 'digit' is outside the 2 classes, 0 to 1; its update was skipped",
          wick_sync(b));
    assert_true(same_weights(a, b));
    wick_model_free(a), wick_model_free(b);
}

TEST(a_wrong_claim_about_memory_is_refused) {
    wick_model *model = classifier(64);
    TwoBatches batches(model, 4);
    batch wrong = batches.device;
    wrong.arrays[0].memory = WICK_HOST;
    REFUSED("it is in GPU memory", wick_step(model, wrong.arrays, 2));
    wrong = batches.device;
    wrong.arrays[0].row_stride = 1 << 24;
    REFUSED("past its allocation", wick_step(model, wrong.arrays, 2));
    wick_model_free(model);
}

TEST(the_hosts_unread_error_survives) {
    void *never;
    assert_int_equal(cudaMalloc(&never, size_t(1) << 50), cudaErrorMemoryAllocation);
    wick_model *model = classifier(16);
    batch b = random_batch(model, 4, 2, 0);
    OK(wick_step(model, b.arrays, 2));
    OK(wick_sync(model));
    assert_int_equal(cudaGetLastError(), cudaErrorMemoryAllocation);
    batch_free(b);
    wick_model_free(model);
}

__global__ void copy_slowly(float *to, const float *from, int count) {
    for (long long start = clock64(); clock64() - start < 20000000;) {
    }
    for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

TEST(a_step_follows_the_callers_work_on_its_stream) {
    cudaStream_t own;
    CUDA_OK(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
    for (cudaStream_t stream : {own, cudaStream_t(nullptr)}) {
        wick_model *hasty = classifier(64, stream), *patient = classifier(64);
        TwoBatches target(hasty, 32), source(hasty, 32);
        for (wick_model *model : {hasty, patient}) OK(wick_step(model, target.host.arrays, 2));
        copy_slowly<<<1, 256, 0, stream>>>(target.on_device(0), source.on_device(0), 32 * 64);
        OK(wick_step(hasty, target.device.arrays, 2));
        CUDA_OK(cudaDeviceSynchronize());
        OK(wick_step(patient, target.device.arrays, 2));
        assert_true(same_weights(hasty, patient));
        wick_model_free(hasty), wick_model_free(patient);
    }
    cudaStreamDestroy(own);
}

__global__ void wait_for_host(const volatile int *go) {
    for (long long start = clock64(); !*go && clock64() - start < 10000000000;) {
    }
}

TEST(only_a_call_that_gives_a_host_value_waits) {
    cudaStream_t stream;
    int *go;
    CUDA_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA_OK(cudaMallocHost(&go, sizeof *go));
    wick_model *model = classifier(64, stream);
    TwoBatches batches(model, 32);
    for (int round = 0; round < 2; round++) { // The first loads the kernels, which may wait.
        *go = !round;
        wait_for_host<<<1, 1, 0, stream>>>(go);
        OK(wick_step(model, batches.host.arrays, 2));
        OK(wick_set_lr(model, nullptr, 0.01));
        OK(wick_forward(model, WICK_TRAIN, batches.device.arrays, 2, nullptr, 0));
        OK(wick_backward(model, WICK_ALL_GRADIENTS, nullptr, 0, nullptr, 0));
        OK(wick_update(model, nullptr));
        if (round) assert_int_equal(cudaStreamQuery(stream), cudaErrorNotReady);
        *go = 1;
        assert_true(last_loss(model) > 0);
        CUDA_OK(cudaStreamQuery(stream));
    }
    wick_model_free(model);
    cudaFreeHost(go);
    cudaStreamDestroy(stream);
}

TEST(a_stream_under_capture_is_left_alone) {
    cudaStream_t stream;
    cudaGraph_t graph;
    size_t nodes;
    CUDA_OK(cudaStreamCreate(&stream));
    wick_model *model = classifier(16, stream);
    TwoBatches batches(model, 4);
    CUDA_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    REFUSED("being captured", wick_step(model, batches.device.arrays, 2));
    CUDA_OK(cudaStreamEndCapture(stream, &graph));
    CUDA_OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    assert_true(nodes == 0 && info_of(model).steps == 0);
    OK(wick_step(model, batches.device.arrays, 2));
    wick_model_free(model);
    cudaGraphDestroy(graph);
    cudaStreamDestroy(stream);
}

TEST(another_thread_may_keep_waiting_for_the_device) {
    std::atomic<bool> done{false};
    std::atomic<int> errors{0};
    std::thread waiter([&] {
        while (!done) errors += cudaDeviceSynchronize() != cudaSuccess;
    });
    wick_status status = WICK_OK;
    bool used_library = false;
    for (int64_t width : {1024, 16}) {
        wick_model *model = classifier(width);
        batch b = random_batch(model, 8192, 2, 0);
        wick_data *data = data_of(&b);
        const char *plan = "";
        if (!status) status = fit_steps(model, data, 200, 4096);
        if (!status) status = wick_describe_plan(model, 4096, &plan);
        used_library |= strstr(plan, "cuBLASLt") != nullptr;
        wick_data_free(data);
        batch_free(b);
        wick_model_free(model);
    }
    done = true;
    waiter.join();
    OK(status);
    assert_true(!errors && used_library);
}

static size_t free_memory() {
    size_t free = 0, total;
    CUDA_OK(cudaDeviceSynchronize());
    CUDA_OK(cudaMemGetInfo(&free, &total));
    return free;
}

TEST(a_model_larger_than_the_gpu_leaks_nothing) {
    constexpr size_t POOL_KEEPS = size_t(128) << 20;
    size_t before = free_memory();
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(40000));
    for (int layer = 0; layer < 64; layer++) x = wick_dense(g, x, 40000, nullptr);
    wick_model *model;
    FAILS(WICK_OUT_OF_MEMORY, "out of GPU memory", wick_model_new(&model, g, nullptr));
    wick_graph_free(g);
    for (int round = 0; round < 200; round++) {
        model = classifier(512);
        batch b = random_batch(model, 4, 2, 0);
        OK(wick_step(model, b.arrays, 2));
        assert_true(last_loss(model) > 0);
        batch_free(b);
        wick_model_free(model);
    }
    assert_true(free_memory() + POOL_KEEPS >= before);
}

TEST(the_hosts_choice_of_gpu_stays) {
    int count, current;
    CUDA_OK(cudaGetDeviceCount(&count));
    if (count < 2) skip();
    CUDA_OK(cudaSetDevice(1));
    wick_model_options first = {};
    first.device = "cuda:0";
    wick_model *elsewhere = model_with(SMALL_CLASSIFIER, first), *automatic = classifier(16);
    CUDA_OK(cudaGetDevice(&current));
    assert_int_equal(current, 1);
    assert_string_equal(info_of(automatic).device, "cuda:1");
    wick_model_free(elsewhere), wick_model_free(automatic);
}

RUN_TESTS(T(unaligned_device_buffers_give_what_host_buffers_give), T(a_wrong_claim_about_memory_is_refused),
          T(the_hosts_unread_error_survives), T(a_step_follows_the_callers_work_on_its_stream),
          T(only_a_call_that_gives_a_host_value_waits), T(a_stream_under_capture_is_left_alone),
          T(another_thread_may_keep_waiting_for_the_device), T(a_model_larger_than_the_gpu_leaks_nothing),
          T(the_hosts_choice_of_gpu_stays))
