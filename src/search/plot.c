#include "search/plot.h"

#include <math.h>
#include <string.h>

#include "base/util.h"

/* In pixels. */
enum {
    WIDTH = 480,
    HEIGHT = 330,
    LEFT = 62,
    RIGHT = WIDTH - 12,
    TOP = 12,
    BOTTOM = HEIGHT - 44,
    LABEL_HEIGHT = 12,
    LETTER_WIDTH = 7,
    LABEL_GAP = 8,
};

static const double least_logarithmic = 1e-6; /* smaller values are drawn here */

void html_text(buffer *out, const char *text) {
    for (; text && *text; text++) {
        if (strchr("<>&\"'", *text))
            buffer_printf(out, "&#%d;", *text);
        else
            buffer_putc(out, *text);
    }
}

/* `low` and `high` are values, or their logarithms; they map to the pixels `from` and `to`. */
typedef struct scale {
    axis along;
    bool vertical;
    double low, high, from, to;
} scale;

static double stretch(const scale *s, double value) {
    return s->along.logarithmic ? log10(fmax(value, least_logarithmic)) : value;
}

static double place(const scale *s, double value) {
    return s->from + (stretch(s, value) - s->low) / (s->high - s->low) * (s->to - s->from);
}

static scale fit(axis along, bool vertical, const mark *marks, size_t count) {
    scale s = {along, vertical, INFINITY, -INFINITY, vertical ? BOTTOM : LEFT, vertical ? TOP : RIGHT};
    for (size_t i = 0; i < count + (along.limit > 0); i++) {
        double value = stretch(&s, i == count ? along.limit : vertical ? marks[i].y : marks[i].x);
        s.low = fmin(s.low, value);
        s.high = fmax(s.high, value);
    }
    double margin = fmax(0.1 * (s.high - s.low), along.logarithmic ? 0.25 : 0.02 * s.high + 1e-9);
    s.low -= margin;
    s.high += margin;
    return s;
}

static void draw_line(buffer *out, const scale *s, double value, const char *style) {
    buffer_printf(out, "<path class=\"%s\" d=\"", style);
    if (s->vertical)
        buffer_printf(out, "M%d %.1fH%d\"/>", LEFT, place(s, value), RIGHT);
    else
        buffer_printf(out, "M%.1f %dV%d\"/>", place(s, value), TOP, BOTTOM);
}

static void draw_tick(buffer *out, const scale *s, double value) {
    if (value < 0 || stretch(s, value) < s->low || stretch(s, value) > s->high)
        return;
    draw_line(out, s, value, "grid");
    buffer_printf(out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"%s\">%g</text>",
                  s->vertical ? LEFT - 6 : place(s, value), s->vertical ? place(s, value) + 4 : BOTTOM + 16,
                  s->vertical ? "end" : "middle", value);
}

static void draw_axis(buffer *out, const scale *s) {
    if (s->along.logarithmic) {
        for (int power = MAX((int)floor(s->low), (int)log10(least_logarithmic)); power <= s->high; power++) {
            draw_tick(out, s, pow(10, power));
            if (s->high - s->low < 3.5)
                draw_tick(out, s, 3 * pow(10, power));
        }
    } else {
        double rough = (s->high - s->low) / 7, unit = pow(10, floor(log10(rough)));
        double step = unit * (rough > 5 * unit ? 10 : rough > 2 * unit ? 5 : 2);
        for (int i = 0; i <= 8; i++)
            draw_tick(out, s, (floor(s->low / step) + i) * step);
    }
    if (s->along.limit > 0)
        draw_line(out, s, s->along.limit, "limit");
    buffer_printf(out, "<text text-anchor=\"middle\" transform=\"translate(%d %d) rotate(%d)\">%s</text>\n",
                  s->vertical ? 12 : (LEFT + RIGHT) / 2, s->vertical ? (TOP + BOTTOM) / 2 : HEIGHT - 6,
                  s->vertical ? -90 : 0, s->along.title);
}

typedef struct box {
    double left, right, y;
} box;

static bool overlaps(box b, const box *taken, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (b.left < taken[i].right && taken[i].left < b.right && fabs(b.y - taken[i].y) < LABEL_HEIGHT)
            return true;
    return false;
}

/* Beside its dot, on the side that has room, and then a line up or down until nothing is in the way. */
static box place_label(box dot, const char *label, const box *taken, size_t count) {
    double width = (double)strlen(label) * LETTER_WIDTH, x = (dot.left + dot.right) / 2;
    for (int attempt = 0; attempt < 18; attempt++) {
        int step = attempt / 2, lines = (step + 1) / 2 * (step % 2 ? -1 : 1);
        double left = attempt % 2 ? x - LABEL_GAP - width : x + LABEL_GAP;
        box b = {left, left + width, dot.y + lines * LABEL_HEIGHT};
        if (b.left > LEFT && b.right < WIDTH && b.y > TOP && b.y < BOTTOM && !overlaps(b, taken, count))
            return b;
    }
    return (box){x + LABEL_GAP, x + LABEL_GAP + width, dot.y};
}

void plot_svg(buffer *out, const char *style, axis x, axis y, const mark *marks, size_t count) {
    count = MIN(count, PLOT_MOST_MARKS);
    scale across = fit(x, false, marks, count), up = fit(y, true, marks, count);
    buffer_printf(out, "<svg viewBox=\"0 0 %d %d\" font-size=\"11\"", WIDTH, HEIGHT);
    if (style)
        buffer_printf(out, " width=\"%d\" xmlns=\"http://www.w3.org/2000/svg\"><style>%s</style>\n",
                      3 * WIDTH / 2, style);
    else
        buffer_puts(out, ">\n");
    draw_axis(out, &across);
    draw_axis(out, &up);
    box taken[2 * PLOT_MOST_MARKS];
    for (size_t i = 0; i < count; i++)
        taken[i] =
            (box){place(&across, marks[i].x) - 5, place(&across, marks[i].x) + 5, place(&up, marks[i].y)};
    for (size_t i = 0; i < count; i++) {
        box label = taken[count + i] = place_label(taken[i], marks[i].label, taken, count + i);
        bool on_left = label.left < taken[i].left;
        buffer_printf(out,
                      "<g class=\"%s\"><circle cx=\"%.1f\" cy=\"%.1f\" r=\"4.5\"/>"
                      "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"%s\">",
                      marks[i].style, taken[i].left + 5, taken[i].y, on_left ? label.right : label.left,
                      label.y + 4, on_left ? "end" : "start");
        html_text(out, marks[i].label);
        buffer_puts(out, "</text></g>\n");
    }
    buffer_puts(out, "</svg>\n");
}

void plot_scatter(buffer *out, const char *caption, axis x, axis y, const mark *marks, size_t count) {
    buffer_printf(out, "<figure><figcaption>%s</figcaption>\n", caption);
    plot_svg(out, NULL, x, y, marks, count);
    buffer_puts(out, "</figure>\n");
}
