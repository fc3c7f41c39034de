/* A table of fields describes a config struct once, for checking, copying and JSON in both directions. */
#pragma once

#include <jansson.h>
#include <wick/image_layers.h>

typedef enum {
    FIELD_INTEGER, /* int64_t */
    FIELD_NUMBER,  /* double */
    FIELD_FLAG,    /* bool */
    FIELD_CHOICE,  /* int: an index into `choices` */
    FIELD_PAIR,    /* int64_t[2]: one number for both axes, or a list. With a `low` of WICK_SAME, that is "same" */
    FIELD_SHAPE,   /* wick_shape */
    FIELD_INIT,    /* wick_init */
    FIELD_NUMBERS  /* number_list */
} field_kind;

typedef struct {
    int64_t count;
    const double *items;
} number_list;

/* A table ends with a field that has no key. */
typedef struct {
    const char *key;
    field_kind kind;
    size_t offset;
    double low, high; /* the range of an integer or a number */
    double fallback;  /* when JSON leaves out an integer, a number, a flag or a choice */
    bool required;
    const char *const *choices; /* ends with NULL */
} field;

#define FIELD(config, member, field_kind) .key = #member, .kind = (field_kind), .offset = offsetof(config, member)

wick_status fields_check(const field *fields, const void *config);
/* A copy that owns its lists, in one allocation; NULL without memory. */
void *fields_clone(const field *fields, const void *config, size_t size);

/* Sets the fields that JSON leaves out to their fallbacks. */
void fields_set_fallbacks(const field *fields, void *config);
/* Overwrites the fields that the object has, and refuses a key that is neither a field nor in `other_keys`.
 * Call fields_release afterwards, also on failure. */
wick_status fields_from_json(const field *fields, json_t *object, const char *const *other_keys, void *config);
void fields_release(const field *fields, void *config);
/* Adds every field to the object; false without memory. */
bool fields_to_json(const field *fields, const void *config, json_t *object);

/* The place of a JSON string among names that end with NULL. */
wick_status json_choice(const json_t *text, const char *const *choices, int *index);
