/* Steps as CUDA graphs. They are built node by node, since during a capture a device-wide wait in any of the host's
 * threads would fail. */
#include "device/cuda/backend.h"
#include "device/cuda/users_kernel.h"

#include <string.h>

/* A graph costs a few microseconds to start, and about ten a node to build. */
enum { NODES_PER_GRAPH = 192, MAX_STEPS_PER_GRAPH = 64, SIZE_RATIO = 8, WORTH_A_GRAPH = 8 };
/* A single step of fewer launches gains less, so it has to come more often. The cache keeps room for those that are
 * still being counted, and lets no more of them push graphs out. */
enum { SHORT_STEP_SIGHTINGS = 4, CANDIDATES = 8 };

/* A plan that calls the library is long enough for the host to keep ahead of it. */
static bool can_replay(const cuda_device *d, const plan *pl) {
    FOR_EACH (l, pl->launches)
        if (!is_one_kernel(pl, l)) return false;
    return d->replays && pl->launches.count;
}

bool is_worth_an_upload(const cuda_device *d, const plan *pl) {
    return pl->launches.count >= WORTH_A_GRAPH && can_replay(d, pl);
}

static bool op_reads_clock(const op *o) {
    switch (o->kind) {
    case OP_RANDOM:
    case OP_DROPOUT:
    case OP_SHIFT:
    case OP_SAMPLE:
    case OP_UPDATE:
    case OP_BLEND:
    case OP_FINISH: return true;
    case OP_POSITIONS:
    case OP_STORE: return o->variant;
    case OP_ATTENTION:
    case OP_ATTENTION_SLOPE: return o->scalar[0] != 0;
    default: return o->drop.scale != 0;
    }
}

/* Only a finish reads the run's alarm, or the update that takes its gradients. Otherwise the number of an earlier run
 * will do for its tag. */
static bool reads_clock(const plan *pl, const run_context *run) {
    FOR_EACH (o, pl->program.ops)
        if (op_reads_clock(o)) return true;
    return run->order.samples || pl->used_spaces >> SPACE_GRADIENTS & 1;
}

static run_clock clock_less(run_clock a, run_clock b) {
    return (run_clock){a.seed, a.run - b.run, a.step - b.step, a.draws - b.draws, a.epoch, a.position - b.position};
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

static replay *least_missed(cuda_device *d) {
    replay *oldest = d->replay_cache, *candidate = NULL;
    int candidates = 0;
    for (replay *r = d->replay_cache; r < d->replay_cache + REPLAY_CACHE_SIZE; r++) {
        if (r->last_used < oldest->last_used) oldest = r;
        if (r->graph) continue;
        candidates++;
        if (!candidate || r->last_used < candidate->last_used) candidate = r;
    }
    return candidates >= CANDIDATES ? candidate : oldest;
}

/* Finds the entry, or makes one without a graph. */
static replay *look_up(cuda_device *d, const plan *pl, const run_context *run, int steps) {
    replay *r = d->replay_cache, *end = r + REPLAY_CACHE_SIZE;
    while (r < end && !matches(r, pl, run, steps)) r++;
    if (r == end) {
        drop(r = least_missed(d));
        r->plan = pl;
        r->steps = steps;
        r->sightings = 0;
        r->advance = (run_clock){0};
        r->reads_clock = reads_clock(pl, run);
        r->rings = has_host_output(run);
        r->context = *run;
        r->context.bindings = memcpy(r->bindings, run->bindings, (size_t)run->binding_count * sizeof *r->bindings);
    }
    r->last_used = ++d->replay_uses;
    r->sightings += !r->graph;
    return r;
}

static wick_status add_kernel_node(cuda_device *d, kernel_call *call, CUgraph graph, CUgraphNode *added) {
    call->args.run.replayed = true;
    CUDA_KERNEL_NODE_PARAMS node = {NULL,
                                    (unsigned)call->blocks,
                                    1,
                                    1,
                                    (unsigned)call->threads,
                                    1,
                                    1,
                                    (unsigned)call->kernel.shared_bytes,
                                    .kernelParams = (void *[]){&call->args}};
    TRY(find_kernel(d, call->kernel.symbol, &node.func));
    return CUDA(cuGraphAddKernelNode, added, graph, NULL, 0, &node);
}

static void prepare_clock_call(const cuda_device *d, const replay *r, run_clock clock, kernel_call *call) {
    call->kernel = kernels_for(&d->base.target)->clock();
    call->blocks = call->threads = 1;
    call->args.run = (run_args){.state = run_state(&r->context), .clock = clock};
}

static wick_status add_own_node(cuda_device *d, const plan *pl, const launch *l, const run_context *run, int steps_left,
                                CUgraph graph, CUgraphNode *added) {
    kernel_call call;
    prepare_call(d, pl, l, run, &call);
    call.args.run.timeline = timeline_for(d, pl, steps_left, (int)(l - pl->launches.items));
    return add_kernel_node(d, &call, graph, added);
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

static wick_status connect_nodes(CUgraph graph, CUgraphNode previous, CUgraphNode added, bool starts_early) {
    const CUgraphEdgeData in_turn = {0}, early = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                                  .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    return previous ? CUDA(cuGraphAddDependencies_v2, graph, &previous, &added, starts_early ? &early : &in_turn, 1)
                    : WICK_OK;
}

static wick_status add_nodes(cuda_device *d, const replay *r, CUgraph graph) {
    CUgraphNode previous = NULL, added;
    run_context run = r->context;
    for (int step = 0; step < r->steps; step++)
        FOR_EACH (l, r->plan->launches) {
            bool is_own = launch_is_own_kernel(l);
            run.clock = clock_after(r->advance, run.order, (uint64_t)step);
            TRY(is_own ? add_own_node(d, r->plan, l, &run, r->steps - 1 - step, graph, &added)
                       : add_callees_node(d, r->plan, launch_op(r->plan, l), &run, graph, &added));
            TRY(connect_nodes(graph, previous, added, is_own && d->launches_early));
            previous = added;
        }
    if (!r->reads_clock && !r->rings) return WICK_OK;
    kernel_call call;
    prepare_clock_call(d, r, r->advance, &call);
    if (r->rings) call.args.run.doorbell = d->end_bell;
    TRY(add_kernel_node(d, &call, graph, &added));
    return connect_nodes(graph, previous, added, d->launches_early);
}

static wick_status build(cuda_device *d, replay *r) {
    CUgraph graph;
    TRY(CUDA(cuGraphCreate, &graph, 0));
    wick_status status = add_nodes(d, r, graph);
    if (!status) status = CUDA(cuGraphInstantiate, &r->graph, graph, 0);
    cuda.cuGraphDestroy(graph);
    return status;
}

/* While calls keep their rhythm, each graph finds the clock where the one before has left it. */
static wick_status launch_graph(cuda_device *d, const replay *r, run_clock clock) {
    run_clock needed = clock_less(clock, r->advance);
    if (r->reads_clock && memcmp(&needed, &d->replay_clock, sizeof needed) != 0) {
        kernel_call call;
        prepare_clock_call(d, r, needed, &call);
        TRY(launch_kernel(d, &call, false));
        d->replay_clock = needed;
    }
    if (r->rings) *d->end_bell = 0;
    TRY(CUDA(cuGraphLaunch, r->graph, d->stream));
    if (r->reads_clock) d->replay_clock = clock;
    return WICK_OK;
}

/* As many graphs of `size` steps as fit. */
static wick_status replay_in_graphs(cuda_device *d, const plan *pl, const run_context *run, int size, int64_t steps,
                                    int64_t *done) {
    replay *r = look_up(d, pl, run, size);
    if (!r->graph && r->reads_clock) {
        r->advance = steps > 1 ? clock_after((run_clock){0}, run->order, (uint64_t)size)
                               : clock_less(run->clock, d->latest_clock);
    }
    if (r->reads_clock) d->latest_clock = run->clock;
    int needed = size * pl->launches.count >= WORTH_A_GRAPH ? 2 : SHORT_STEP_SIGHTINGS;
    if (!r->graph && r->sightings < needed && steps - *done < 2 * (int64_t)size) return WICK_OK;
    /* A graph is only a faster way, so one that cannot be built is no failure. */
    if (!r->graph && build(d, r)) return WICK_OK;
    for (; steps - *done >= size; *done += size)
        TRY(launch_graph(d, r, clock_after(run->clock, run->order, (uint64_t)*done)));
    d->awaits_end_bell = r->rings && steps == 1;
    return WICK_OK;
}

wick_status replay_steps(cuda_device *d, const plan *pl, const run_context *run, int64_t steps, int64_t *done) {
    if (!can_replay(d, pl)) return WICK_OK;
    /* A lone op has such short arguments that it starts sooner without a graph. */
    if (steps == 1 && pl->program.ops.count == 1) return WICK_OK;
    if (steps == 1) return replay_in_graphs(d, pl, run, 1, 1, done);
    int size = (int)larger(1, smaller(NODES_PER_GRAPH / pl->launches.count, MAX_STEPS_PER_GRAPH));
    for (; size * pl->launches.count >= WORTH_A_GRAPH; size = size > 1 ? (int)divide_up(size, SIZE_RATIO) : 0)
        if (steps - *done >= size) TRY(replay_in_graphs(d, pl, run, size, steps, done));
    return WICK_OK;
}
