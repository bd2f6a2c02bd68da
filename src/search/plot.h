/* HTML text, and scatter plots as SVG. */
#pragma once

#include "base/buffer.h"

/* Appends text, which may be NULL, with the characters that HTML reads as markup escaped. */
void html_text(buffer *out, const char *text);

typedef struct axis {
    const char *title;
    bool logarithmic;
    double limit; /* drawn as a dashed line if above 0 */
} axis;

typedef struct mark {
    double x, y;
    const char *label, *style; /* the style is a CSS class */
} mark;

enum {
    PLOT_MOST_MARKS = 32,
};

/* `style` is NULL inside a page, or the CSS of a file that stands alone. */
void plot_svg(buffer *out, const char *style, axis x, axis y, const mark *marks, size_t count);
/* The same as a figure of a page. */
void plot_scatter(buffer *out, const char *caption, axis x, axis y, const mark *marks, size_t count);
