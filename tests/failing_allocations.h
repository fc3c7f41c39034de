/* Makes one chosen allocation fail. It defines malloc and its kin, so a program includes it once. */
#ifndef WICK_TESTS_FAILING_ALLOCATIONS_H
#define WICK_TESTS_FAILING_ALLOCATIONS_H

#include "support.h"

#include <errno.h>
#include <link.h>
#include <stdatomic.h>

static int64_t countdown; /* the allocation that brings it to 0 fails */
static int64_t requests;
static _Thread_local bool is_in_call;

__attribute__((no_sanitize_address)) static bool is_chosen_to_fail(void) {
    requests += is_in_call;
    return is_in_call && --countdown == 0;
}

/* The host. These stand in front of the C library's functions, or the sanitizer's. */

#ifdef WICK_SANITIZED
#define REAL(name) "__interceptor_" #name
#else
#define REAL(name) "__libc_" #name
#endif
void *real_malloc(size_t) __asm__(REAL(malloc));
void *real_calloc(size_t, size_t) __asm__(REAL(calloc));
void *real_realloc(void *, size_t) __asm__(REAL(realloc));
void *real_memalign(size_t, size_t) __asm__(REAL(memalign));
void real_free(void *) __asm__(REAL(free));

/* The code whose allocations may fail: wick's, and that of the libraries which are written to survive it. */
static struct { uintptr_t start, size; } fallible[8];
static int fallible_count;
static atomic_long host_blocks;

static int note_library(struct dl_phdr_info *library, size_t size, void *names) {
    (void)size;
    for (const char *const *name = names; *name; name++)
        for (int i = 0; strstr(library->dlpi_name, *name) && i < library->dlpi_phnum; i++) {
            const ElfW(Phdr) *part = &library->dlpi_phdr[i];
            if (part->p_type != PT_LOAD || !(part->p_flags & PF_X)) continue;
            fallible[fallible_count].start = library->dlpi_addr + part->p_vaddr;
            fallible[fallible_count++].size = part->p_memsz;
        }
    return 0;
}

/* The sanitizer allocates before it can check anything. */
#define EARLY __attribute__((no_sanitize("address", "undefined")))

EARLY static bool fails_for(const void *caller) {
    for (int i = 0; i < fallible_count; i++)
        if ((uintptr_t)caller - fallible[i].start < fallible[i].size && is_chosen_to_fail()) {
            errno = ENOMEM;
            return true;
        }
    return false;
}

EARLY static void *counted(void *block) {
    if (block) host_blocks++;
    return block;
}

#define FAILS_HERE fails_for(__builtin_return_address(0))
EARLY void *malloc(size_t size) { return FAILS_HERE ? NULL : counted(real_malloc(size)); }
EARLY void *calloc(size_t count, size_t size) { return FAILS_HERE ? NULL : counted(real_calloc(count, size)); }
EARLY void *aligned_alloc(size_t alignment, size_t size) {
    return FAILS_HERE ? NULL : counted(real_memalign(alignment, size));
}
EARLY void *realloc(void *block, size_t size) {
    return FAILS_HERE ? NULL : block ? real_realloc(block, size) : counted(real_malloc(size));
}
EARLY void free(void *block) {
    if (block) host_blocks--;
    real_free(block);
}

#endif
