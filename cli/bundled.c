/* The descriptions that come with wick, by name. */
#include "../src/core/spelling.h"
#include "commands.h"

#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* An installed program has them under share/, and one in a build folder beside itself. */
static const char *models_folder(void) {
    static char folder[PATH_MAX];
    char program[PATH_MAX];
    const char *home = realpath("/proc/self/exe", program) ? dirname(program) : ".";
    snprintf(folder, sizeof folder, "%s/wick-models", home);
    if (access(folder, F_OK)) snprintf(folder, sizeof folder, "%s/%s", home, INSTALLED_MODELS);
    return folder;
}

static int is_description(const struct dirent *entry) { return !fnmatch("*.json", entry->d_name, 0); }

static void for_each_name(void (*visit)(const char *name, void *user), void *user) {
    struct dirent **entries = NULL;
    int count = scandir(models_folder(), &entries, is_description, alphasort);
    for (int i = 0; i < count; i++) {
        *strrchr(entries[i]->d_name, '.') = 0;
        visit(entries[i]->d_name, user);
        free(entries[i]);
    }
    free(entries);
}

static void print_name(const char *name, void *to) { fprintf(to, " %s", name); }
static void consider_name(const char *name, void *typed) { spelling_consider(typed, "", name); }

void print_bundled_models(FILE *to) { for_each_name(print_name, to); }

const char *find_model(const char *path) {
    static char bundled[PATH_MAX];
    struct stat facts;
    if (strchr(path, '/') || (!stat(path, &facts) && !S_ISDIR(facts.st_mode))) return path;
    snprintf(bundled, sizeof bundled, "%s/%s.json", models_folder(), path);
    if (!access(bundled, F_OK)) return bundled;
    spelling typed = {path};
    for_each_name(consider_name, &typed);
    if (*typed.hint) quit(EXIT_FAILURE, "%s is neither a file nor a bundled model%s", path, typed.hint);
    return path;
}
