/* Balances a pole on a cart with PPO. One trunk has two heads, the loss is the program's own, values come from a
 * network that slowly tracks the trained one, and the finished policy is tested on the CPU.
 * usage: cartpole [SEED [DEVICE]] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <wick/wick.h>

enum { CARTS = 16, HORIZON = 64, SAMPLES = CARTS * HORIZON, BATCH = 128, PASSES = 8, ROUNDS = 100, EPISODE = 500 };
static const float DISCOUNT = 0.99f, LAMBDA = 0.95f, CLIP = 0.2f, RATE = 1e-3f;
/* Keeps values within 0 and 1, so that the critic does not drown the policy in the trunk. */
static const float REWARD = 0.01f;

typedef struct {
    float x, speed, angle, spin;
} state;

/* One step of one cart. wick reads the states, and writes the values, in place. */
typedef struct {
    state before, after;
    float value, next_value, chance, advantage;
    int action;
    bool fell, ended;
} sample;

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "cartpole: %s\n", wick_error());
    exit(1);
}

static float wobble(void) { return (float)(0.1 * drand48() - 0.05); }
static state start(void) { return (state){wobble(), wobble(), wobble(), wobble()}; }
static bool has_fallen(state s) { return fabsf(s.x) > 2.4f || fabsf(s.angle) > 0.20944f; }

/* The physics of Barto, Sutton and Anderson, with the constants of Gym's CartPole-v1. */
static state push(state s, int action) {
    const float gravity = 9.8f, mass = 1.1f, pole_mass = 0.1f, length = 0.5f, tick = 0.02f;
    float sine = sinf(s.angle), cosine = cosf(s.angle);
    float pull = ((action ? 10.0f : -10.0f) + pole_mass * length * s.spin * s.spin * sine) / mass;
    float turn = (gravity * sine - cosine * pull) / (length * (4.0f / 3 - pole_mass * cosine * cosine / mass));
    float shove = pull - pole_mass * length * turn * cosine / mass;
    return (state){s.x + tick * s.speed, s.speed + tick * shove, s.angle + tick * s.spin, s.spin + tick * turn};
}

static wick_model *make_network(const char *device, uint64_t seed) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "state", WICK_SHAPE(4));
    x = wick_standardize(g, x, (double[]){0, 0, 0, 0}, (double[]){1, 1, 0.1, 1}, 4);
    for (int i = 0; i < 2; i++)
        x = wick_relu(g, wick_dense(g, x, 64, &(wick_dense_options){.init = wick_init_orthogonal(1)}));
    wick_dense(g, x, 1, &(wick_dense_options){.name = "policy", .init = wick_init_orthogonal(0.01)});
    wick_dense(g, x, 1, &(wick_dense_options){.name = "value"});
    wick_model *model;
    must(wick_model_new(&model, g, &(wick_model_options){device, .threads = 1, .seed = seed}));
    wick_graph_free(g);
    return model;
}

static wick_buffer floats(const char *name, const void *first, int count, int width, size_t stride) {
    return (wick_buffer){name, first, WICK_SHAPE(count, width), .row_stride = (int64_t)(stride / sizeof(float))};
}

static void predict(wick_model *model, const char *head, const state *in, float *out, int count, size_t stride) {
    wick_buffer states = floats("state", in, count, 4, stride), results = floats(head, out, count, 1, stride);
    must(wick_predict(model, &states, 1, &results, 1, WICK_RAW));
}

/* The policy's head is the log-odds of pushing right. */
static float chance_of(int action, float logit) { return 1 / (1 + expf(action ? -logit : logit)); }

static void play(wick_model *model, state *carts, int *ages, sample *samples) {
    for (sample *now = samples; now < samples + SAMPLES; now += CARTS) {
        for (int i = 0; i < CARTS; i++) now[i].before = carts[i];
        predict(model, "policy", &now->before, &now->chance, CARTS, sizeof *now);
        for (int i = 0; i < CARTS; i++) {
            sample *s = &now[i];
            s->action = drand48() < chance_of(1, s->chance);
            s->chance = chance_of(s->action, s->chance);
            s->after = push(s->before, s->action);
            s->fell = has_fallen(s->after);
            s->ended = s->fell || ++ages[i] == EPISODE;
            carts[i] = s->ended ? start() : s->after;
            if (s->ended) ages[i] = 0;
        }
    }
}

/* Generalized advantage estimation. Returns the advantages' typical size. */
static float judge(wick_model *target, sample *samples) {
    float squares = 0;
    predict(target, "value", &samples->before, &samples->value, SAMPLES, sizeof *samples);
    predict(target, "value", &samples->after, &samples->next_value, SAMPLES, sizeof *samples);
    for (int i = SAMPLES - 1; i >= 0; i--) {
        sample *s = &samples[i];
        s->advantage = REWARD + (s->fell ? 0 : DISCOUNT * s->next_value) - s->value;
        if (!s->ended && i + CARTS < SAMPLES) s->advantage += DISCOUNT * LAMBDA * s[CARTS].advantage;
        squares += s->advantage * s->advantage;
    }
    return sqrtf(squares / SAMPLES) + REWARD;
}

/* One update on random samples: the clipped objective, and the values' squared error. */
static void learn(wick_model *model, const sample *samples, float typical_advantage) {
    sample batch[BATCH];
    float logits[BATCH], values[BATCH];
    for (int i = 0; i < BATCH; i++) batch[i] = samples[lrand48() % SAMPLES];
    wick_buffer states = floats("state", &batch->before, BATCH, 4, sizeof *batch);
    wick_buffer heads[] = {floats("policy", logits, BATCH, 1, 0), floats("value", values, BATCH, 1, 0)};
    must(wick_forward(model, WICK_TRAIN, &states, 1, heads, 2));
    for (int i = 0; i < BATCH; i++) { /* each output makes way for its gradient */
        const sample *s = &batch[i];
        float chance = chance_of(s->action, logits[i]), ratio = chance / s->chance;
        float slope = ratio * (1 - chance) * (s->action ? 1.0f : -1.0f);
        bool is_clipped = s->advantage > 0 ? ratio > 1 + CLIP : ratio < 1 - CLIP;
        logits[i] = is_clipped ? 0 : -slope * s->advantage / typical_advantage / BATCH;
        values[i] = 2 * (values[i] - s->value - s->advantage) / BATCH;
    }
    must(wick_backward(model, WICK_ALL_GRADIENTS, heads, 2, NULL, 0));
    must(wick_update(model, NULL));
}

static double mean_length(wick_model *policy, int episodes) {
    int steps = 0;
    for (int episode = 0; episode < episodes; episode++) {
        state s = start();
        for (int age = 0; age < EPISODE && !has_fallen(s); age++, steps++) {
            float logit;
            predict(policy, "policy", &s, &logit, 1, 0);
            s = push(s, logit > 0);
        }
    }
    return (double)steps / episodes;
}

int main(int argc, char **argv) {
    uint64_t seed = argc > 1 ? strtoull(argv[1], NULL, 10) : 0;
    const char *device = argc > 2 ? argv[2] : NULL;
    wick_model *model = make_network(device, seed), *target = make_network(device, 0), *policy = make_network("cpu", 0);
    must(wick_copy_weights(target, model));

    static sample samples[SAMPLES];
    state carts[CARTS];
    int ages[CARTS] = {0};
    srand48((long)seed);
    for (int i = 0; i < CARTS; i++) carts[i] = start();
    for (int round = 0; round < ROUNDS; round++) {
        play(model, carts, ages, samples);
        float typical_advantage = judge(target, samples);
        must(wick_set_optimizer(model, NULL, wick_adam(RATE * (1 - (double)round / ROUNDS))));
        for (int i = 0; i < PASSES * SAMPLES / BATCH; i++) {
            learn(model, samples, typical_advantage);
            must(wick_track_weights(target, model, 0.05));
        }
    }

    must(wick_copy_weights(policy, model));
    printf("mean length %.1f of %d over 100 episodes, after %d steps of training\n", mean_length(policy, 100), EPISODE,
           ROUNDS * SAMPLES);
    wick_model_free(model);
    wick_model_free(target);
    wick_model_free(policy);
    return 0;
}
