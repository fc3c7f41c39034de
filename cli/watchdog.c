#include "watchdog.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

/* The limit counts this process's own computing, so neither a slow disk nor a busy machine reaches it. It allows for
 * gzip, which can unpack to a thousand times its size. */
enum { LEAST_SECONDS = 10, BYTES_PER_SECOND = 100 << 10 };

static const int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGVTALRM};
enum { SIGNAL_COUNT = sizeof signals / sizeof *signals };

static struct sigaction usual_actions[SIGNAL_COUNT];
static stack_t usual_stack;
static char messages[2][PATH_MAX + 128];

static void give_up(int signal_number) {
    const char *message = messages[signal_number == SIGVTALRM];
    ssize_t ignored = write(STDERR_FILENO, message, strlen(message));
    (void)ignored;
    _exit(EXIT_FAILURE);
}

static void limit_time(time_t limit) { setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value = {limit}}, NULL); }

void watchdog_start(const char *path) {
    static char stack[1 << 16]; /* for a crash by endless recursion */
    struct stat facts;
    for (int i = 0; i < 2; i++)
        snprintf(messages[i], sizeof messages[i], "%s: %s seems to be damaged: reading it %s\n",
                 program_invocation_short_name, path, i ? "does not end" : "crashed");
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, &usual_stack);
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = give_up, .sa_flags = SA_ONSTACK}, &usual_actions[i]);
    if (!stat(path, &facts) && S_ISREG(facts.st_mode)) limit_time(LEAST_SECONDS + facts.st_size / BYTES_PER_SECOND);
}

void watchdog_stop(void) {
    limit_time(0);
    for (int i = 0; i < SIGNAL_COUNT; i++) sigaction(signals[i], &usual_actions[i], NULL);
    sigaltstack(&usual_stack, NULL);
}

wick_status load_watched(wick_data **data, const char *path, wick_split split, wick_model *model) {
    watchdog_start(path);
    wick_status status = wick_data_load_for(data, path, split, model);
    watchdog_stop();
    return status;
}
