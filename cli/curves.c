/* Loss and accuracy over the steps, as SVG. */
#include "escape.h"
#include "journal.h"

#include <math.h>

/* In pixels. */
enum { PLOT_WIDTH = 380, PLOT_HEIGHT = 280, LEFT = 70, RIGHT = 30, TOP = 70, BOTTOM = 55 };
enum { PANEL_WIDTH = LEFT + PLOT_WIDTH + RIGHT, MOST_DOTS = 60 };

typedef enum { LOSS, ACCURACY } measure;
static const char *const series_names[] = {"training", "validation"}, *const colours[] = {"#1f6fb2", "#d9730d"};

typedef struct {
    const journal_entry *entries;
    size_t count;
    measure shown;
} panel;

static double figure(const panel *p, int series, size_t index) {
    const wick_metrics *metrics = series ? &p->entries[index].validation : &p->entries[index].training;
    return p->shown == LOSS ? metrics->loss : 100 * metrics->accuracy;
}

static size_t count_points(const panel *p, int series) {
    size_t count = 0;
    for (size_t i = 0; i < p->count; i++) count += isfinite(figure(p, series, i)) != 0;
    return count;
}

typedef struct {
    double low, spacing;
    int intervals;
} axis;

/* Ticks at 1, 2 or 5 times a power of ten, that take in both ends. */
static axis axis_over(double low, double high, double least_spacing) {
    double wanted = fmax((high - low) / 6, least_spacing), unit = pow(10, floor(log10(wanted))), ratio = wanted / unit;
    axis a = {.spacing = unit * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10)};
    a.low = floor(low / a.spacing) * a.spacing;
    a.intervals = (int)fmin(fmax(1, ceil((high - a.low) / a.spacing)), 10);
    return a;
}

static axis vertical_axis(const panel *p) {
    double low = NAN, high = NAN;
    for (int series = 0; series < 2; series++)
        for (size_t i = 0; i < p->count; i++) {
            if (!isfinite(figure(p, series, i))) continue;
            low = fmin(low, figure(p, series, i));
            high = fmax(high, figure(p, series, i));
        }
    return isnan(low) ? axis_over(0, 1, 0) : axis_over(low, high, fmax(fabs(high), 1e-30) * 1e-3);
}

static double share_of(axis a, double number) { return (number - a.low) / (a.spacing * a.intervals); }

static void draw_grid(FILE *to, axis x, axis y) {
    for (int i = 0; i <= x.intervals; i++) {
        int at = PLOT_WIDTH * i / x.intervals;
        fprintf(to,
                "<path d=\"M%d 0V%d\" stroke=\"#ddd\"/><text x=\"%d\" y=\"%d\" text-anchor=\"middle\">%.0f</text>\n",
                at, PLOT_HEIGHT, at, PLOT_HEIGHT + 18, x.low + i * x.spacing);
    }
    for (int i = 0; i <= y.intervals; i++) {
        int at = PLOT_HEIGHT - PLOT_HEIGHT * i / y.intervals;
        fprintf(to, "<path d=\"M0 %dH%d\" stroke=\"#ddd\"/><text x=\"-8\" y=\"%d\" text-anchor=\"end\">%.5g</text>\n",
                at, PLOT_WIDTH, at + 4, (round(y.low / y.spacing) + i) * y.spacing);
    }
    fprintf(to, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">step</text>\n", PLOT_WIDTH / 2, PLOT_HEIGHT + 40);
}

static void draw_series(FILE *to, const panel *p, int series, axis x, axis y) {
    fprintf(to, "<g class=\"%s\" fill=\"%s\"><text x=\"%d\" y=\"-10\" text-anchor=\"end\">%s</text>\n",
            series_names[series], colours[series], PLOT_WIDTH - (series || !count_points(p, 1) ? 0 : 80),
            series_names[series]);
    for (int as_dots = 0; as_dots <= (count_points(p, series) <= MOST_DOTS); as_dots++) {
        if (!as_dots)
            fprintf(to, "<polyline fill=\"none\" stroke=\"%s\" stroke-width=\"1.5\" points=\"", colours[series]);
        for (size_t i = 0; i < p->count; i++)
            if (isfinite(figure(p, series, i)))
                fprintf(to, as_dots ? "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"2.5\"/>" : "%.1f,%.1f ",
                        PLOT_WIDTH * share_of(x, (double)p->entries[i].step),
                        PLOT_HEIGHT * (1 - share_of(y, figure(p, series, i))));
        if (!as_dots) fputs("\"/>\n", to);
    }
    fputs("</g>\n", to);
}

static void draw_panel(FILE *to, const panel *p) {
    axis x = axis_over((double)p->entries[0].step, (double)p->entries[p->count - 1].step, 1), y = vertical_axis(p);
    fprintf(to, "<g transform=\"translate(%d %d)\"><text y=\"-10\" font-weight=\"bold\">%s</text>\n",
            LEFT + (int)p->shown * PANEL_WIDTH, TOP, p->shown == LOSS ? "loss" : "accuracy, %");
    draw_grid(to, x, y);
    for (int series = 0; series < 2; series++)
        if (count_points(p, series)) draw_series(to, p, series, x, y);
    fputs("</g>\n", to);
}

void write_curves(FILE *to, const char *title, const journal_entry *entries, size_t count) {
    const panel loss = {entries, count, LOSS}, accuracy = {entries, count, ACCURACY};
    int width = PANEL_WIDTH * (count_points(&accuracy, 0) ? 2 : 1), height = TOP + PLOT_HEIGHT + BOTTOM;
    fprintf(to,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\" "
            "font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n<text x=\"%d\" y=\"28\" font-size=\"16\">",
            width, height, width, height, LEFT);
    write_xml_text(to, title);
    fputs("</text>\n", to);
    draw_panel(to, &loss);
    if (width > PANEL_WIDTH) draw_panel(to, &accuracy);
    fputs("</svg>\n", to);
}
