// A neural field inside a CUDA program: the program's own kernel writes coordinates and colours on its own stream, and
// a network learns the image from them. Then it asks where the learned image changes fastest.
// usage: field IMAGE.ppm [STEPS]
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>
#include <wick/wick.h>

constexpr int BATCH = 1 << 18, THREADS = 256;

static void quit(const char *cause) {
    fprintf(stderr, "field: %s\n", cause);
    exit(1);
}

static void must(wick_status status) {
    if (status) quit(wick_error());
}

template <class T> static T *on_gpu(size_t count) {
    T *memory;
    if (cudaError_t error = cudaMalloc(&memory, count * sizeof(T))) quit(cudaGetErrorString(error));
    return memory;
}

struct Image {
    int width, height;
    unsigned char *pixels; // on the GPU
};

static Image read_image(const char *path) {
    Image image;
    FILE *file = fopen(path, "rb");
    if (!file || fscanf(file, "P6 %5d %5d 255%*c", &image.width, &image.height) != 2 || image.width < 1 ||
        image.height < 1 || image.width > 16384 || image.height > 16384)
        quit("the image must be a binary PPM without comments, of up to 16384 pixels a side");
    std::vector<unsigned char> pixels(size_t(3) * image.width * image.height);
    if (fread(pixels.data(), 1, pixels.size(), file) != pixels.size()) quit("the image is cut off");
    fclose(file);
    image.pixels = on_gpu<unsigned char>(pixels.size());
    cudaMemcpy(image.pixels, pixels.data(), pixels.size(), cudaMemcpyHostToDevice);
    cudaDeviceSynchronize();
    return image;
}

// Steps of a large prime visit every pixel, and spread each batch over the whole image.
__global__ void sample(Image image, long long first, float2 *places, float3 *colours) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, count = image.width * image.height;
    int pixel = int((first + i) % count * 2654435761LL % count);
    const unsigned char *rgb = image.pixels + 3 * pixel;
    places[i] = {(pixel % image.width + 0.5f) / image.width, (pixel / image.width + 0.5f) / image.height};
    colours[i] = {rgb[0] / 255.0f, rgb[1] / 255.0f, rgb[2] / 255.0f};
}

__global__ void fill_with_thirds(float3 *values) {
    values[blockIdx.x * blockDim.x + threadIdx.x] = {1 / 3.0f, 1 / 3.0f, 1 / 3.0f};
}

static wick_model *make_field(cudaStream_t stream, int steps) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_frequencies(g, wick_input(g, "place", WICK_SHAPE(2)), 8);
    for (int layer = 0; layer < 3; layer++) x = wick_sine(g, wick_dense(g, x, 256, nullptr), 4);
    wick_mse(g, wick_dense(g, x, 3, nullptr), wick_input(g, "colour", WICK_SHAPE(3)), nullptr);
    wick_model_options options = {};
    options.device = "cuda";
    options.precision = WICK_BF16;
    options.stream = stream;
    wick_model *model;
    must(wick_model_new(&model, g, &options));
    wick_graph_free(g);
    wick_optimizer muon = wick_muon(0.02);
    muon.weight_decay = 0;
    muon.schedule = WICK_LINEAR;
    muon.schedule_steps = steps;
    must(wick_set_optimizer(model, nullptr, muon));
    return model;
}

static wick_buffer batch_of(const void *data, int width, wick_memory memory = WICK_DEVICE) {
    return {nullptr, data, WICK_SHAPE(BATCH, width), WICK_FLOAT32, memory, 0};
}

int main(int argc, char **argv) {
    int steps = argc > 2 ? atoi(argv[2]) : 400;
    if (argc < 2 || argc > 3 || steps < 1) quit("usage: field IMAGE.ppm [STEPS]");
    Image image = read_image(argv[1]);
    float2 *places = on_gpu<float2>(BATCH);
    float3 *colours = on_gpu<float3>(BATCH);
    const wick_buffer batch[] = {batch_of(places, 2), batch_of(colours, 3)};
    cudaStream_t stream;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);

    auto start = std::chrono::steady_clock::now();
    wick_model *model = make_field(stream, steps);
    for (int step = 0; step < steps; step++) { // nothing here waits
        sample<<<BATCH / THREADS, THREADS, 0, stream>>>(image, (long long)step * BATCH, places, colours);
        must(wick_step(model, batch, 2));
    }
    wick_metrics metrics;
    must(wick_forward(model, WICK_EVAL, batch, 2, nullptr, 0));
    must(wick_last_metrics(model, &metrics));
    printf("%.2f dB after %d steps and %.2f s\n", -10 * log10(metrics.loss), steps,
           std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());

    // The gradient of the brightness, a third of each colour, with respect to the place.
    std::vector<float2> slopes(BATCH), where(BATCH);
    const wick_buffer to_slopes = batch_of(slopes.data(), 2, WICK_HOST);
    must(wick_forward(model, WICK_EVAL, batch, 1, &batch[1], 1));
    fill_with_thirds<<<BATCH / THREADS, THREADS, 0, stream>>>(colours);
    must(wick_backward(model, WICK_INPUT_GRADIENTS_ONLY, &batch[1], 1, &to_slopes, 1));
    cudaMemcpy(where.data(), places, BATCH * sizeof(float2), cudaMemcpyDeviceToHost);
    auto steepness = [&](int i) { return hypotf(slopes[i].x / image.width, slopes[i].y / image.height); };
    int steepest = 0;
    for (int i = 1; i < BATCH; i++) steepest = steepness(i) > steepness(steepest) ? i : steepest;
    printf("the sharpest edge, %.2f a pixel, is at (%d, %d)\n", steepness(steepest),
           int(where[steepest].x * image.width), int(where[steepest].y * image.height));

    wick_model_free(model);
    cudaStreamDestroy(stream);
    cudaFree(places);
    cudaFree(colours);
    cudaFree(image.pixels);
}
