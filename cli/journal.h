/* The course of a training run: as lines, as a bar on a terminal, and for --log and --plot. */
#pragma once

#include "commands.h"

typedef struct {
    int64_t step, epoch;
    double seconds;
    wick_metrics training, validation; /* the second is NaN where there was none */
} journal_entry;

typedef struct {
    const invocation *given;
    int64_t tick; /* for wick_fit's report_every */
    int64_t period, first_step;
    double started, drawn;
    bool has_bar, shows_bar;
    wick_metrics sums; /* since the latest entry */
    double best_loss;  /* of the validations */
    journal_entry *entries;
    size_t count, capacity;
    FILE *log;
} journal;

void journal_open(journal *j, const invocation *given, const wick_model *model);
void journal_add(journal *j, const wick_progress *progress);
void journal_clear_bar(journal *j);
/* Writes the plot. */
void journal_close(journal *j);

/* curves.c. Loss and accuracy over the steps, as SVG. */
void write_curves(FILE *to, const char *title, const journal_entry *entries, size_t count);
