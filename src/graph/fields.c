#include "graph/fields.h"

#include "core/basics.h"
#include "core/error.h"
#include "core/shape.h"
#include "core/spelling.h"
#include "core/text.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MEMBER(type, config, f) ((type *)((char *)(config) + (f)->offset))

static const char *const init_names[] = {
    "default",       "constant",        "uniform",        "normal",     "xavier_uniform",
    "xavier_normal", "kaiming_uniform", "kaiming_normal", "orthogonal", NULL};

#define INIT_NUMBER(name, member, least, otherwise) \
    { name, FIELD_NUMBER, offsetof(wick_init, member), .low = (least), .high = FLT_MAX, .fallback = (otherwise) }

static const field *init_fields(wick_init_kind kind) {
    static const field none[] = {{0}}, constant[] = {INIT_NUMBER("value", first, -FLT_MAX, 0), {0}},
                       uniform[] = {INIT_NUMBER("low", first, -FLT_MAX, 0),
                                    INIT_NUMBER("high", second, -FLT_MAX, 1),
                                    {0}},
                       normal[] = {INIT_NUMBER("mean", first, -FLT_MAX, 0), INIT_NUMBER("std", second, 0, 1), {0}},
                       gain[] = {INIT_NUMBER("gain", first, 0, 1), {0}},
                       slope[] = {INIT_NUMBER("slope", first, 0, 0), {0}};
    static const field *const tables[] = {none, constant, uniform, normal, gain, gain, slope, slope, gain};
    return tables[kind];
}

static wick_status check_range(const field *f, double number) {
    if (number >= f->low && number <= f->high) return WICK_OK;
    if (f->high >= FLT_MAX && number < f->low) return REFUSE("%.10g is below %.10g", number, f->low);
    return REFUSE("%.10g is outside %.10g to %.10g", number, f->low, f->high);
}

static wick_status check_field(const field *f, const void *config) {
    switch (f->kind) {
    case FIELD_INTEGER: return check_range(f, (double)*MEMBER(int64_t, config, f));
    case FIELD_NUMBER: return check_range(f, *MEMBER(double, config, f));
    case FIELD_PAIR:
        TRY(check_range(f, (double)MEMBER(int64_t, config, f)[0]));
        return check_range(f, (double)MEMBER(int64_t, config, f)[1]);
    case FIELD_SHAPE: return shape_check(MEMBER(wick_shape, config, f));
    case FIELD_INIT: {
        const wick_init *init = MEMBER(wick_init, config, f);
        if ((unsigned)init->kind > WICK_INIT_ORTHOGONAL) return REFUSE("%d is no kind of initialiser", init->kind);
        if (init->kind == WICK_INIT_UNIFORM && init->first > init->second)
            return REFUSE("low, %g, is above high, %g", init->first, init->second);
        return fields_check(init_fields(init->kind), init);
    }
    case FIELD_NUMBERS: {
        const number_list *list = MEMBER(number_list, config, f);
        if (list->count < 1 || list->count > MAX_DIMENSION || !list->items) return REFUSE("expected a list of numbers");
        for (int64_t i = 0; i < list->count; i++) TRY(check_range(f, list->items[i]));
        return WICK_OK;
    }
    default: return WICK_OK;
    }
}

wick_status fields_check(const field *fields, const void *config) {
    for (const field *f = fields; f && f->key; f++) {
        wick_status status = check_field(f, config);
        if (status) return FAIL_WITHIN(status, "%s", f->key);
    }
    return WICK_OK;
}

void *fields_clone(const field *fields, const void *config, size_t size) {
    size_t head = (size_t)round_up((int64_t)size + 1, sizeof(double)), numbers = 0;
    for (const field *f = fields; f && f->key; f++)
        if (f->kind == FIELD_NUMBERS) numbers += (size_t)MEMBER(number_list, config, f)->count;
    char *copy = malloc(head + numbers * sizeof(double));
    if (!copy) return NULL;
    if (size) memcpy(copy, config, size);
    double *next = (double *)(copy + head);
    for (const field *f = fields; f && f->key; f++) {
        if (f->kind != FIELD_NUMBERS) continue;
        const number_list *list = MEMBER(number_list, config, f);
        MEMBER(number_list, copy, f)->items = memcpy(next, list->items, (size_t)list->count * sizeof(double));
        next += list->count;
    }
    return copy;
}

void fields_set_fallbacks(const field *fields, void *config) {
    for (const field *f = fields; f && f->key; f++) {
        if (f->kind == FIELD_INTEGER || f->kind == FIELD_PAIR) *MEMBER(int64_t, config, f) = (int64_t)f->fallback;
        if (f->kind == FIELD_PAIR) MEMBER(int64_t, config, f)[1] = (int64_t)f->fallback;
        if (f->kind == FIELD_NUMBER) *MEMBER(double, config, f) = f->fallback;
        if (f->kind == FIELD_FLAG) *MEMBER(bool, config, f) = f->fallback != 0;
        if (f->kind == FIELD_CHOICE) *MEMBER(int, config, f) = (int)f->fallback;
    }
}

wick_status json_choice(const json_t *text, const char *const *choices, int *index) {
    for (*index = 0; json_is_string(text) && choices[*index]; ++*index)
        if (!strcmp(choices[*index], json_string_value(text))) return WICK_OK;
    name_list known = {0};
    for (int i = 0; choices[i]; i++) name_list_add(&known, choices[i]);
    if (!json_is_string(text)) return REFUSE("expected one of %s", known.text);
    spelling typed = {json_string_value(text)};
    for (int i = 0; choices[i]; i++) spelling_consider(&typed, "", choices[i]);
    if (*typed.hint) return REFUSE("\"%.100s\" is unknown%s", typed.text, typed.hint);
    return REFUSE("\"%.100s\" is none of %s", typed.text, known.text);
}

/* 128.0 and 1e3 are whole numbers too: many writers of JSON know no difference. */
static wick_status read_integer(const json_t *json, int64_t *integer) {
    double number = json_number_value(json);
    if (!json_is_number(json) || number != floor(number) || fabs(number) > 0x1p53)
        return REFUSE("expected a whole number");
    *integer = (int64_t)number;
    return WICK_OK;
}

static wick_status read_pair(const field *f, json_t *json, int64_t *pair) {
    if (json_is_array(json) && json_array_size(json) != 2)
        return REFUSE("expected one number, or two: [height, width]");
    for (size_t i = 0; i < 2; i++) {
        const json_t *item = json_is_array(json) ? json_array_get(json, i) : json;
        bool may_be_same = f->low == WICK_SAME && json_is_string(item);
        if (may_be_same && strcmp(json_string_value(item), "same") != 0)
            return REFUSE("expected a whole number or \"same\"");
        if (may_be_same)
            pair[i] = WICK_SAME;
        else
            TRY(read_integer(item, &pair[i]));
        if (!may_be_same && pair[i] < 0) return REFUSE("%lld is negative", (long long)pair[i]);
    }
    return WICK_OK;
}

static json_t *write_axis(int64_t number) { return number == WICK_SAME ? json_string("same") : json_integer(number); }

static wick_status read_shape(const json_t *json, wick_shape *shape) {
    if (!json_is_array(json) || json_array_size(json) >= WICK_MAX_RANK)
        return REFUSE("expected a list of up to %d dimensions, such as [28, 28, 1]", WICK_MAX_RANK - 1);
    *shape = (wick_shape){.rank = (int64_t)json_array_size(json)};
    for (int i = 0; i < shape->rank; i++) TRY(read_integer(json_array_get(json, (size_t)i), &shape->dims[i]));
    return WICK_OK;
}

/* Either "orthogonal" or {"type": "orthogonal", "gain": 2}. */
static wick_status read_init(json_t *json, wick_init *init) {
    int kind;
    TRY(json_choice(json_is_object(json) ? json_object_get(json, "type") : json, init_names, &kind));
    init->kind = (wick_init_kind)kind;
    fields_set_fallbacks(init_fields(init->kind), init);
    if (!json_is_object(json)) return WICK_OK;
    return fields_from_json(init_fields(init->kind), json, (const char *const[]){"type", NULL}, init);
}

static wick_status read_numbers(const json_t *json, number_list *list) {
    size_t count = json_array_size(json);
    if (!count) return REFUSE("expected a list of numbers");
    double *items = malloc(count * sizeof *items);
    if (!items) return NO_MEMORY();
    *list = (number_list){(int64_t)count, items};
    for (size_t i = 0; i < count; i++) {
        if (!json_is_number(json_array_get(json, i))) return REFUSE("expected a list of numbers");
        items[i] = json_number_value(json_array_get(json, i));
    }
    return WICK_OK;
}

static wick_status read_field(const field *f, json_t *json, void *config) {
    switch (f->kind) {
    case FIELD_INTEGER: return read_integer(json, MEMBER(int64_t, config, f));
    case FIELD_NUMBER:
        *MEMBER(double, config, f) = json_number_value(json);
        return json_is_number(json) ? WICK_OK : REFUSE("expected a number");
    case FIELD_FLAG:
        *MEMBER(bool, config, f) = json_is_true(json);
        return json_is_boolean(json) ? WICK_OK : REFUSE("expected true or false");
    case FIELD_CHOICE: return json_choice(json, f->choices, MEMBER(int, config, f));
    case FIELD_PAIR: return read_pair(f, json, MEMBER(int64_t, config, f));
    case FIELD_SHAPE: return read_shape(json, MEMBER(wick_shape, config, f));
    case FIELD_INIT: return read_init(json, MEMBER(wick_init, config, f));
    case FIELD_NUMBERS: return read_numbers(json, MEMBER(number_list, config, f));
    }
    return WICK_OK;
}

static wick_status check_key(const char *key, const field *fields, const char *const *other_keys) {
    name_list known = {0};
    for (const field *f = fields; f && f->key; f++) {
        if (!strcmp(f->key, key)) return WICK_OK;
        name_list_add(&known, f->key);
    }
    for (const char *const *other = other_keys; other && *other; other++) {
        if (!strcmp(*other, key)) return WICK_OK;
        name_list_add(&known, *other);
    }
    spelling typed = {key};
    for (const field *f = fields; f && f->key; f++) spelling_consider(&typed, "", f->key);
    for (const char *const *other = other_keys; other && *other; other++) spelling_consider(&typed, "", *other);
    return REFUSE("unknown key \"%.100s\"; the keys here are %s%s", key, known.text, typed.hint);
}

wick_status fields_from_json(const field *fields, json_t *object, const char *const *other_keys, void *config) {
    if (!json_is_object(object)) return REFUSE("expected an object in braces");
    const char *key;
    json_t *json;
    json_object_foreach (object, key, json) TRY(check_key(key, fields, other_keys));
    for (const field *f = fields; f && f->key; f++) {
        json = json_object_get(object, f->key);
        if (!json && f->required) return REFUSE("\"%s\" is missing", f->key);
        wick_status status = json ? read_field(f, json, config) : WICK_OK;
        if (status) return FAIL_WITHIN(status, "%s", f->key);
    }
    return WICK_OK;
}

void fields_release(const field *fields, void *config) {
    for (const field *f = fields; f && f->key; f++)
        if (f->kind == FIELD_NUMBERS) free((void *)MEMBER(number_list, config, f)->items);
}

static json_t *write_field(const field *f, const void *config) {
    json_t *json = NULL;
    bool whole = true;
    switch (f->kind) {
    case FIELD_INTEGER: return json_integer(*MEMBER(int64_t, config, f));
    case FIELD_NUMBER: return json_real(*MEMBER(double, config, f));
    case FIELD_FLAG: return json_boolean(*MEMBER(bool, config, f));
    case FIELD_CHOICE: return json_string(f->choices[*MEMBER(int, config, f)]);
    case FIELD_PAIR:
        return json_pack("[oo]", write_axis(MEMBER(int64_t, config, f)[0]), write_axis(MEMBER(int64_t, config, f)[1]));
    case FIELD_SHAPE: {
        const wick_shape *shape = MEMBER(wick_shape, config, f);
        json = json_array();
        for (int i = 0; i < shape->rank; i++) whole &= !json_array_append_new(json, json_integer(shape->dims[i]));
        break;
    }
    case FIELD_INIT: {
        const wick_init *init = MEMBER(wick_init, config, f);
        json = json_pack("{ss}", "type", init_names[init->kind]);
        whole = fields_to_json(init_fields(init->kind), init, json);
        break;
    }
    case FIELD_NUMBERS: {
        const number_list *list = MEMBER(number_list, config, f);
        json = json_array();
        for (int64_t i = 0; i < list->count; i++) whole &= !json_array_append_new(json, json_real(list->items[i]));
        break;
    }
    }
    if (whole) return json;
    json_decref(json);
    return NULL;
}

bool fields_to_json(const field *fields, const void *config, json_t *object) {
    for (const field *f = fields; f && f->key; f++)
        if (json_object_set_new(object, f->key, write_field(f, config))) return false;
    return object != NULL;
}
