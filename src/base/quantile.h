/* Medians and percentiles. */
#pragma once

#include <stddef.h>

/* Sorts at least one value, and interpolates as NumPy does. A `share` of 0.5 gives the median. */
double quantile(double *values, size_t count, double share);
