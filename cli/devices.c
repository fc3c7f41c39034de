/* wick devices. */
#include "commands.h"

#include <inttypes.h>
#include <stdio.h>

static json_t *describe_gpu(const invocation *given, int index) {
    wick_gpu_info gpu;
    char label[16], capability[32];
    must(wick_get_gpu(index, &gpu));
    snprintf(label, sizeof label, "cuda:%d", index);
    snprintf(capability, sizeof capability, "%d.%d", gpu.major, gpu.minor);
    say(given, "%s: %s, compute capability %s, %s tensor cores\n", label, gpu.name, capability,
        gpu.has_tensor_cores ? "with" : "without usable");
    say(given, "  memory: %" PRId64 " MiB", gpu.total_bytes >> 20);
    if (gpu.free_bytes >= 0) say(given, ", %" PRId64 " MiB free", gpu.free_bytes >> 20);
    say(given, ", %.0f GB/s\n  %d multiprocessors, warps of %d threads\n", gpu.bytes_per_second / 1e9,
        gpu.multiprocessors, gpu.warp_size);
    say(given, "  limits: %d threads and %" PRId64 " bytes of shared memory a block, grids of %d x %d x %d\n",
        gpu.max_block_threads, gpu.max_block_shared_bytes, gpu.max_grid[0], gpu.max_grid[1], gpu.max_grid[2]);
    return json_pack("{ss ss ss sb si si si s[iii] sI sI so sf}", "device", label, "name", gpu.name,
                     "compute_capability", capability, "tensor_cores", gpu.has_tensor_cores, "multiprocessors",
                     gpu.multiprocessors, "warp_size", gpu.warp_size, "max_block_threads", gpu.max_block_threads,
                     "max_grid", gpu.max_grid[0], gpu.max_grid[1], gpu.max_grid[2], "max_block_shared_bytes",
                     (json_int_t)gpu.max_block_shared_bytes, "total_bytes", (json_int_t)gpu.total_bytes, "free_bytes",
                     gpu.free_bytes < 0 ? json_null() : json_integer(gpu.free_bytes), "bytes_per_second",
                     gpu.bytes_per_second);
}

/* The smallest model shows what the options come to. */
static wick_model *open_probe(const wick_model_options *options) {
    wick_graph *graph = wick_graph_new();
    wick_model *probe;
    wick_input(graph, "x", WICK_SHAPE(1));
    must(wick_model_new(&probe, graph, options));
    wick_graph_free(graph);
    return probe;
}

void command_devices(const invocation *given, wick_model *none) {
    (void)none;
    wick_model *cpu = open_probe(&(wick_model_options){"cpu", .threads = given->model.threads});
    json_t *devices = json_pack("[{ss ss}]", "device", "cpu", "name", info_of(cpu).device_name);
    say(given, "cpu: %s\n", info_of(cpu).device_name);
    int count;
    if (wick_count_gpus(&count)) say(given, "cuda: %s\n", wick_error());
    for (int i = 0; i < count; i++) json_array_append_new(devices, describe_gpu(given, i));
    wick_model *chosen = open_probe(&given->model);
    say(given, "a model would run on %s\n", info_of(chosen).device);
    end_result(given, json_pack("{ss sb so}", "device", info_of(chosen).device, "cuda_built", wick_has_cuda(),
                                "devices", devices));
    wick_model_free(chosen);
    wick_model_free(cpu);
}
