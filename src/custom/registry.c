#include "custom/registry.h"

#include "core/options.h"
#include "graph/description.h"

#include <stdatomic.h>
#include <string.h>

/* A list that only grows at its head needs no lock, which a fork could leave held. */
static const registered_type *_Atomic newest;

wick_status identifier_set(identifier *id, const char *name) {
    if (!name) return REFUSE("a name is NULL");
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789");
    if (!length || name[length] || length > MAX_IDENTIFIER_BYTES || *name <= '9')
        return REFUSE("the name '%.60s' is no C identifier of up to %d bytes", name, MAX_IDENTIFIER_BYTES);
    memcpy(id->text, name, length + 1);
    return WICK_OK;
}

static const registered_type *find_from(const registered_type *entry, const char *name) {
    while (entry && strcmp(entry->name.text, name) != 0) entry = entry->next;
    return entry;
}

wick_status registry_add(registered_type *entry, const char *name) {
    TRY(identifier_set(&entry->name, name));
    if (is_built_in_type(name)) return REFUSE("wick has a type of that name");
    entry->type.name = entry->name.text;
    entry->type.config_size = sizeof(custom_config);
    entry->next = newest;
    do
        if (find_from(entry->next, name)) return REFUSE("a type of that name is registered already");
    while (!atomic_compare_exchange_weak(&newest, &entry->next, entry));
    return WICK_OK;
}

const layer_type *registry_find(const char *name) { return name ? (const layer_type *)find_from(newest, name) : NULL; }

static wick_status make_config(const layer_type *type, const wick_custom_options *options, custom_config *config) {
    int count = ((const registered_type *)type)->setting_count;
    for (int i = count; i < WICK_MAX_LAYER_SETTINGS; i++)
        if (options->settings[i] != 0)
            return REFUSE("settings[%d] is given, but the type '%s' has %d settings", i, type->name, count);
    memcpy(config->settings, options->settings, sizeof config->settings);
    config->frozen = options->frozen;
    return WICK_OK;
}

wick_node wick_custom_sized(wick_graph *graph, const char *type, const wick_node *inputs, int count,
                            const wick_custom_options *options, size_t size) {
    wick_custom_options chosen;
    custom_config config;
    const layer_type *found = registry_find(type);
    graph_note(graph, IMPORT(chosen, options, size));
    wick_status status = found ? make_config(found, &chosen, &config)
                               : REFUSE("no type named '%.60s' is registered", type ? type : "(NULL)");
    graph_note(graph, status);
    return status ? (wick_node){0} : graph_add(graph, found, &config, inputs, count, chosen.name);
}

wick_status wick_fail(wick_status status, const char *message) { return FAIL(status, "%s", message ? message : ""); }
