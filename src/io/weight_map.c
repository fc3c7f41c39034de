#include "io/weight_map.h"

#include "core/options.h"
#include "core/text.h"
#include "graph/json_text.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_STARS = 8 };

/* The text that each '*' stood for, and after them the rest of the name: ".weight" when a layer was named. */
typedef struct {
    const char *start[MAX_STARS + 1], *end[MAX_STARS + 1];
} captures;

/* Each star takes as little as it can. Only the latest ever has to take more, so this never backtracks far. */
static bool matches_up_to(const char *pattern, const char *name, const char *end, captures *taken) {
    const char *after_star = NULL;
    int star = -1;
    while (name < end || *pattern) {
        if (*pattern == '*') {
            star += star < MAX_STARS - 1;
            taken->start[star] = taken->end[star] = name;
            after_star = ++pattern;
        } else if (name < end && *pattern == *name) {
            pattern++;
            name++;
        } else if (after_star && taken->end[star] < end) {
            pattern = after_star;
            name = ++taken->end[star];
        } else {
            return false;
        }
    }
    taken->start[MAX_STARS] = end;
    return true;
}

/* A pattern stands for a whole name, or for its layer: the part before the last dot. */
static bool captured(const char *pattern, const char *name, captures *taken) {
    const char *dot = strrchr(name, '.');
    return matches_up_to(pattern, name, name + strlen(name), taken) ||
           (dot && matches_up_to(pattern, name, dot, taken));
}

static bool matches(const char *pattern, const char *name) { return captured(pattern, name, &(captures){0}); }

static bool is_listed(const char *const *patterns, const char *name) {
    while (patterns && *patterns && !matches(*patterns, name)) patterns++;
    return patterns && *patterns;
}

static bool is_under_rule(const weight_map *map, const char *rule, const char *name) {
    size_t index;
    json_t *pattern;
    json_array_foreach (json_object_get(map->rules, rule), index, pattern)
        if (matches(json_string_value(pattern), name)) return true;
    return false;
}

static int count_stars(const char *pattern) {
    int count = 0;
    for (; *pattern; pattern++) count += *pattern == '*';
    return count;
}

static wick_status check_renames(json_t *renames) {
    if (!json_is_object(renames)) return REFUSE("expected an object such as {\"head\": \"fc\"}");
    const char *own;
    json_t *theirs;
    json_object_foreach (renames, own, theirs)
        if (!json_string_length(theirs) || count_stars(own) > MAX_STARS ||
            count_stars(json_string_value(theirs)) != count_stars(own))
            return REFUSE("\"%.300s\" needs a name in quotes with as many '*' as it has, up to %d", own, MAX_STARS);
    return WICK_OK;
}

static wick_status check_names(const json_t *names) {
    size_t count = 0;
    while (json_is_string(json_array_get(names, count))) count++;
    return json_is_array(names) && count == json_array_size(names) ? WICK_OK : REFUSE("expected a list of names");
}

static wick_status read_rules(weight_map *map) {
    static const char *const keys[] = {"rename", "transpose", "ignore", "channels_last", NULL};
    TRY(json_parse(map->options.map, strnlen(map->options.map, MAX_JSON_BYTES + 1), &map->rules));
    TRY(fields_from_json(NULL, map->rules, keys, NULL));
    const char *key;
    json_t *rule;
    json_object_foreach (map->rules, key, rule) {
        wick_status status = strcmp(key, "rename") ? check_names(rule) : check_renames(rule);
        if (status) return FAIL_WITHIN(status, "%s", key);
    }
    return WICK_OK;
}

/* The first rule that matches decides. NULL without memory. */
static char *name_in_file(const weight_map *map, const char *name) {
    const char *own;
    json_t *theirs;
    json_object_foreach (json_object_get(map->rules, "rename"), own, theirs) {
        captures taken = {0};
        if (!captured(own, name, &taken)) continue;
        text_builder built = {0};
        const char *rest = json_string_value(theirs);
        for (int i = 0, stars = count_stars(own); i < stars; i++, rest = strchr(rest, '*') + 1)
            text_append(&built, "%.*s%.*s", (int)strcspn(rest, "*"), rest, (int)(taken.end[i] - taken.start[i]),
                        taken.start[i]);
        text_append(&built, "%s%s", rest, taken.start[MAX_STARS]);
        if (!built.failed) return built.text;
        free(built.text);
        return NULL;
    }
    return strdup(name);
}

static bool matches_a_parameter(const wick_model *model, const char *pattern) {
    for (int i = 0; i < parameter_count(model); i++)
        if (matches(pattern, model->parameter_names[i])) return true;
    return false;
}

/* A slip in these two rules would give wrong weights of the right shape. */
static wick_status apply_layout_rules(weight_map *map) {
    size_t index;
    json_t *name;
    json_array_foreach (json_object_get(map->rules, "transpose"), index, name) {
        bool found = false;
        for (int i = 0; i < parameter_count(map->model); i++)
            if (parameter_at(map->model, i)->shape.rank == 2 &&
                matches(json_string_value(name), map->model->parameter_names[i]))
                found = map->parameters[i].layout.transposed = true;
        if (!found) return REFUSE("the map: transpose: no matrix matches '%.300s'", json_string_value(name));
    }
    json_array_foreach (json_object_get(map->rules, "channels_last"), index, name) {
        int found = graph_find(map->model->graph, json_string_value(name));
        if (found < 0) return REFUSE("the map: channels_last: no layer is named '%.300s'", json_string_value(name));
        map->orders[found].keeps_order = true;
    }
    return WICK_OK;
}

wick_status weight_map_open(weight_map *map, const wick_model *model, const wick_weights_options *options, size_t size,
                            bool for_pytorch) {
    *map = (weight_map){model};
    TRY(IMPORT(map->options, options, size));
    wick_status status = map->options.map ? read_rules(map) : WICK_OK;
    if (status) return FAIL_WITHIN(status == WICK_BAD_FILE ? WICK_BAD_ARGUMENT : status, "the map");
    map->orders = calloc((size_t)model->graph->nodes.count, sizeof *map->orders);
    map->parameters = calloc((size_t)parameter_count(model) + 1, sizeof *map->parameters);
    if (!map->orders || !map->parameters) return NO_MEMORY();
    for (int i = 0; i < parameter_count(model); i++) {
        const char *name = model->parameter_names[i];
        bool is_chosen =
            (!map->options.only || is_listed(map->options.only, name)) && !is_listed(map->options.except, name);
        map->parameters[i] =
            (mapped_parameter){name_in_file(map, name),
                               is_chosen,
                               {model->graph, for_pytorch ? map->orders : NULL, parameter_at(model, i)}};
        if (!map->parameters[i].name) return NO_MEMORY();
    }
    TRY(apply_layout_rules(map));
    return for_pytorch ? torch_find_orders(model->graph, map->orders) : WICK_OK;
}

void weight_map_close(weight_map *map) {
    for (int i = 0; map->parameters && map->parameters[i].name; i++) free(map->parameters[i].name);
    free(map->parameters);
    free(map->orders);
    json_decref(map->rules);
}

bool weight_map_allows_extra(const weight_map *map, const char *name) {
    return map->options.only || is_listed(map->options.except, name) || is_under_rule(map, "ignore", name) ||
           matches("*." BATCH_COUNTER, name);
}

static bool matches_a_key(json_t *object, const char *pattern) {
    const char *key;
    json_t *entry;
    json_object_foreach (object, key, entry)
        if (matches(pattern, key)) return true;
    return false;
}

wick_status weight_map_check_patterns(const weight_map *map, json_t *in_file) {
    if (map->options.only && !*map->options.only) return REFUSE("only: the list is empty");
    for (const char *const *pattern = map->options.only; pattern && *pattern; pattern++)
        if (!matches_a_parameter(map->model, *pattern)) return REFUSE("only: no parameter matches '%.300s'", *pattern);
    for (const char *const *pattern = map->options.except; pattern && *pattern; pattern++)
        if (!matches_a_parameter(map->model, *pattern) && !matches_a_key(in_file, *pattern))
            return REFUSE("except: nothing matches '%.300s'", *pattern);
    return WICK_OK;
}
