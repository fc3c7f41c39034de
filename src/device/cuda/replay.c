/* Steps as CUDA graphs. They are built node by node, since during a capture a device-wide wait in any of the host's
 * threads would fail. */
#include "device/cuda/backend.h"
#include "device/cuda/users_kernel.h"

#include <string.h>

/* A graph costs a few microseconds to start, and about ten a node to build. */
enum { NODES_PER_GRAPH = 192, MAX_STEPS_PER_GRAPH = 64, SIZE_RATIO = 8, WORTH_A_GRAPH = 8 };

/* A plan that calls the library is long enough for the host to keep ahead of it. */
static bool can_replay(const cuda_device *d, const plan *pl) {
    FOR_EACH (l, pl->launches)
        if (!is_one_kernel(pl, l)) return false;
    return d->replays && pl->launches.count;
}

bool replays_single_steps(const cuda_device *d, const plan *pl) {
    return pl->launches.count >= WORTH_A_GRAPH && can_replay(d, pl);
}

static void drop(replay *r) {
    if (r->graph) cuda.cuGraphExecDestroy(r->graph);
    r->plan = NULL;
    r->graph = NULL;
    r->last_used = 0;
}

void forget_replays(cuda_device *d, const plan *pl) {
    for (replay *r = d->replay_cache; r < d->replay_cache + REPLAY_CACHE_SIZE; r++)
        if (!pl || r->plan == pl) drop(r);
}

static bool matches(const replay *r, const plan *pl, const run_context *run, int steps) {
    if (r->plan != pl || r->steps != steps || memcmp(&r->context.order, &run->order, sizeof run->order) != 0 ||
        memcmp(r->context.spaces, run->spaces, sizeof run->spaces) != 0)
        return false;
    for (int i = 0; i < run->binding_count; i++) {
        const binding *a = &r->bindings[i], *b = &run->bindings[i];
        if (a->data != b->data || a->stride != b->stride || a->type != b->type) return false;
    }
    return true;
}

/* Finds the entry, or makes one without a graph. */
static replay *look_up(cuda_device *d, const plan *pl, const run_context *run, int steps, bool *is_new) {
    replay *r = d->replay_cache, *oldest = r;
    for (; r < d->replay_cache + REPLAY_CACHE_SIZE && !matches(r, pl, run, steps); r++)
        if (r->last_used < oldest->last_used) oldest = r;
    *is_new = r == d->replay_cache + REPLAY_CACHE_SIZE;
    if (*is_new) {
        drop(r = oldest);
        r->plan = pl;
        r->steps = steps;
        r->context = *run;
        r->context.bindings = memcpy(r->bindings, run->bindings, (size_t)run->binding_count * sizeof *r->bindings);
    }
    r->last_used = ++d->replay_uses;
    return r;
}

static wick_status add_own_node(cuda_device *d, const plan *pl, const launch *l, const run_context *run, int steps_left,
                                CUgraph graph, CUgraphNode *added) {
    kernel_call call;
    prepare_call(d, pl, l, run, &call);
    call.args.run.replayed = true;
    call.args.run.timeline = timeline_for(d, pl, steps_left, (int)(l - pl->launches.items));
    CUDA_KERNEL_NODE_PARAMS node = {NULL,
                                    (unsigned)call.blocks,
                                    1,
                                    1,
                                    (unsigned)call.threads,
                                    1,
                                    1,
                                    (unsigned)call.kernel.shared_bytes,
                                    .kernelParams = (void *[]){&call.args}};
    TRY(find_kernel(d, call.kernel.symbol, &node.func));
    return CUDA(cuGraphAddKernelNode, added, graph, NULL, 0, &node);
}

static wick_status add_callees_node(cuda_device *d, const plan *pl, const op *o, const run_context *run, CUgraph graph,
                                    CUgraphNode *added) {
    callee_kernel ready;
    TRY(o->callee->prepare(&pl->program, o, run, d->base.ordinal, &ready));
    const int32_t *grid = ready.launch.grid, *block = ready.launch.block;
    CUDA_KERNEL_NODE_PARAMS node = {ready.kernel->function,
                                    grid[0],
                                    grid[1],
                                    grid[2],
                                    block[0],
                                    block[1],
                                    block[2],
                                    (unsigned)ready.launch.shared_bytes,
                                    .kernelParams = (void *[]){ready.argument}};
    return CUDA(cuGraphAddKernelNode, added, graph, NULL, 0, &node);
}

static wick_status add_nodes(cuda_device *d, const replay *r, CUgraph graph) {
    const CUgraphEdgeData in_turn = {0}, early = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                                  .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    CUgraphNode previous = NULL, added;
    run_context run = r->context;
    for (int step = 0; step < r->steps; step++)
        FOR_EACH (l, r->plan->launches) {
            bool is_own = launch_is_own_kernel(l);
            run.clock = clock_after((run_clock){0}, run.order, (uint64_t)step);
            TRY(is_own ? add_own_node(d, r->plan, l, &run, r->steps - 1 - step, graph, &added)
                       : add_callees_node(d, r->plan, launch_op(r->plan, l), &run, graph, &added));
            const CUgraphEdgeData *edge = is_own && d->launches_early ? &early : &in_turn;
            if (previous) TRY(CUDA(cuGraphAddDependencies_v2, graph, &previous, &added, edge, 1));
            previous = added;
        }
    return WICK_OK;
}

static wick_status build(cuda_device *d, replay *r) {
    CUgraph graph;
    TRY(CUDA(cuGraphCreate, &graph, 0));
    wick_status status = add_nodes(d, r, graph);
    if (!status) status = CUDA(cuGraphInstantiate, &r->graph, graph, 0);
    cuda.cuGraphDestroy(graph);
    return status;
}

static wick_status launch_graph(cuda_device *d, const replay *r, run_clock clock) {
    kernel_call call;
    call.kernel = kernels_for(&d->base.target)->clock();
    call.blocks = call.threads = 1;
    call.args.run = (run_args){.state = run_state(&r->context), .clock = clock};
    TRY(launch_kernel(d, &call, false));
    return CUDA(cuGraphLaunch, r->graph, d->stream);
}

wick_status replay_steps(cuda_device *d, const plan *pl, const run_context *run, int64_t steps, int64_t *done) {
    if (!can_replay(d, pl)) return WICK_OK;
    int size = (int)larger(1, smaller(NODES_PER_GRAPH / pl->launches.count, MAX_STEPS_PER_GRAPH));
    for (; size * pl->launches.count >= WORTH_A_GRAPH; size = size > 1 ? (int)divide_up(size, SIZE_RATIO) : 0) {
        if (steps - *done < size) continue;
        bool is_new;
        replay *r = look_up(d, pl, run, size, &is_new);
        if (is_new && steps - *done < 2 * (int64_t)size) continue; /* it may never come again */
        /* A graph is only a faster way, so one that cannot be built is no failure. */
        if (!r->graph && build(d, r)) continue;
        for (; steps - *done >= size; *done += size)
            TRY(launch_graph(d, r, clock_after(run->clock, run->order, (uint64_t)*done)));
    }
    return WICK_OK;
}
