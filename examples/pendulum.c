/* Swings a pendulum up with soft actor-critic. Both critics, their target networks, the policy and the temperature are
 * one graph, so an update is one step.
 * usage: pendulum [STEPS [DEVICE [SEED [CHECKPOINT]]]] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wick/wick.h>

enum { WIDTH = 64, BATCH = 256, EPISODE = 200, RANDOM_STEPS = 1000, MEMORY = 1 << 16, TIMED_STEPS = 1000 };
static const double DISCOUNT = 0.98, TRAIL = 0.01, TARGET_ENTROPY = -1;

typedef struct {
    float angle, spin;
} pendulum;

typedef struct {
    float state[3], action, reward, next[3];
} sample;

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "pendulum: %s\n", wick_error());
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static float either_way(double most) { return (float)(most * (2 * drand48() - 1)); }
static pendulum start(void) { return (pendulum){either_way(M_PI), either_way(1)}; }

static void observe(pendulum p, float *state) {
    state[0] = cosf(p.angle);
    state[1] = sinf(p.angle);
    state[2] = p.spin;
}

/* The physics and the reward of Gym's Pendulum-v1. An action is from -1 to 1. */
static float swing(pendulum *p, float action) {
    float torque = 2 * action, angle = remainderf(p->angle, (float)(2 * M_PI));
    float reward = -(angle * angle + 0.1f * p->spin * p->spin + 0.001f * torque * torque);
    p->spin = fminf(8, fmaxf(-8, p->spin + 0.05f * (15 * sinf(angle) + 3 * torque)));
    p->angle = angle + 0.05f * p->spin;
    return reward;
}

static wick_node network(wick_graph *g, wick_node x, int outputs) {
    for (int i = 0; i < 2; i++) x = wick_relu(g, wick_dense(g, x, WIDTH, NULL));
    return wick_dense(g, x, outputs, NULL);
}

static wick_node pair(wick_graph *g, wick_node a, wick_node b) { return wick_concat(g, (wick_node[]){a, b}, 2, -1); }

typedef struct {
    wick_node action, log_density;
} choice;

/* Draws from a normal distribution and squashes it. log(1 - tanh(x)^2) is 2 * (log(2) + x - softplus(2x)). */
static choice choose(wick_graph *g, wick_node head) {
    wick_node log_std = wick_clamp(g, wick_slice(g, head, -1, 1, 1), -5, 2), noise = wick_normal(g, log_std);
    wick_node x = wick_add(g, wick_slice(g, head, -1, 0, 1), wick_multiply(g, wick_exp(g, log_std), noise));
    wick_node doubled = wick_scale(g, x, 2, 0);
    wick_node squash = wick_subtract(g, wick_scale(g, wick_softplus(g, doubled), 2, -log(4)), doubled);
    wick_node normal = wick_subtract(g, wick_scale(g, wick_square(g, noise), -0.5, -0.5 * log(2 * M_PI)), log_std);
    return (choice){wick_tanh(g, x), wick_add(g, normal, squash)};
}

static wick_model *make_agent(const char *device, uint64_t seed) {
    wick_graph *g = wick_graph_new();
    wick_node state = wick_input(g, "state", WICK_SHAPE(3)), action = wick_input(g, "action", WICK_SHAPE(1));
    wick_node reward = wick_input(g, "reward", WICK_SHAPE(1)), next = wick_input(g, "next", WICK_SHAPE(3));
    wick_node log_alpha = wick_parameter(g, "log_alpha", WICK_SHAPE(1), wick_init_constant(0));
    wick_node alpha = wick_stop_gradient(g, wick_exp(g, log_alpha)), head = wick_name(g, network(g, state, 2), "head");
    choice now = choose(g, head), later = choose(g, wick_reapply(g, state, head, next));
    wick_name(g, now.action, "choice");

    wick_node taken = pair(g, state, action), first = network(g, taken, 1), second = network(g, taken, 1);
    wick_node least = wick_minimum(g, first, second);
    wick_node ahead = wick_reuse(g, taken, least, pair(g, next, later.action), &(wick_reuse_options){.trail = TRAIL});
    ahead = wick_subtract(g, ahead, wick_multiply(g, alpha, later.log_density));
    wick_node target = wick_stop_gradient(g, wick_add(g, reward, wick_scale(g, ahead, DISCOUNT, 0)));
    wick_mse(g, first, target, NULL);
    wick_mse(g, second, target, NULL);

    wick_node worth = wick_reuse(g, taken, least, pair(g, state, now.action), &(wick_reuse_options){.detach = true});
    wick_minimize(g, wick_subtract(g, wick_multiply(g, alpha, now.log_density), worth), 1);
    wick_node shortfall = wick_stop_gradient(g, wick_scale(g, now.log_density, 1, TARGET_ENTROPY));
    wick_minimize(g, wick_multiply(g, log_alpha, shortfall), -1);

    wick_model *model;
    must(wick_model_new(&model, g, &(wick_model_options){device, .threads = 1, .seed = seed}));
    must(wick_set_optimizer(model, NULL, wick_adam(1e-3)));
    wick_graph_free(g);
    return model;
}

static void predict(wick_model *model, const float *state, const char *name, float *result, int width) {
    must(wick_predict(model, &(wick_buffer){"state", state, WICK_SHAPE(1, 3)}, 1,
                      &(wick_buffer){name, result, WICK_SHAPE(1, width)}, 1, WICK_RAW));
}

static wick_buffer column(const float *first, int width) {
    return (wick_buffer){NULL, first, WICK_SHAPE(BATCH, width), .row_stride = sizeof(sample) / sizeof(float)};
}

static void learn(wick_model *model, const sample *memory, long count) {
    sample batch[BATCH];
    for (int i = 0; i < BATCH; i++) batch[i] = memory[lrand48() % (count < MEMORY ? count : MEMORY)];
    wick_buffer inputs[] = {column(batch->state, 3), column(&batch->action, 1), column(&batch->reward, 1),
                            column(batch->next, 3)};
    must(wick_step(model, inputs, 4));
}

static double mean_return(wick_model *model, int episodes) {
    double total = 0;
    for (int episode = 0; episode < episodes; episode++) {
        pendulum p = start();
        for (int age = 0; age < EPISODE; age++) {
            float state[3], head[2];
            observe(p, state);
            predict(model, state, "head", head, 2);
            total += swing(&p, tanhf(head[0]));
        }
    }
    return total / episodes;
}

int main(int argc, char **argv) {
    static sample memory[MEMORY];
    long steps = RANDOM_STEPS + (argc > 1 ? labs(strtol(argv[1], NULL, 10)) : 12000);
    long seed = argc > 3 ? strtol(argv[3], NULL, 10) : 0;
    wick_model *model = make_agent(argc > 2 ? argv[2] : NULL, (uint64_t)seed);
    pendulum p = {0};
    srand48(seed);
    for (long step = 0; step < steps; step++) {
        sample *s = &memory[step % MEMORY];
        if (step % EPISODE == 0) p = start();
        observe(p, s->state);
        s->action = either_way(1);
        if (step >= RANDOM_STEPS) predict(model, s->state, "choice", &s->action, 1);
        s->reward = swing(&p, s->action);
        observe(p, s->next);
        if (step >= RANDOM_STEPS) learn(model, memory, step + 1);
    }
    printf("mean return %.1f over 100 episodes, after %ld steps\n", mean_return(model, 100), steps);
    if (argc > 4) must(wick_save(model, argv[4]));

    double began = seconds(); /* without the acting in between */
    for (int i = 0; i < TIMED_STEPS; i++) learn(model, memory, steps);
    must(wick_sync(model));
    printf("%.1f microseconds a training step\n", (seconds() - began) * 1e6 / TIMED_STEPS);
    wick_model_free(model);
    return 0;
}
