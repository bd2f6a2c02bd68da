/* The kernels of array_jobs.h, written once for the CPU and for CUDA. A *team* works on one span: the lanes
 * of a vector, or the threads of a block. The file that includes this defines:
 *
 *   SPAN_FUNCTION           how to declare an inlined function
 *   EACH(j, count)          a loop that the team shares, with a member always getting the same j
 *   EACH_SUM(j, count, ...) the same, for a body that adds to these variables
 *   EACH_MAX(j, count, v)   the same, for a body that raises one
 *   team_sum(), team_max()  the team's result from what such a loop left
 *   exponential()           which may give 0 for what is below 1e-26 */
#pragma once

#include <math.h>

#include "backend/array_jobs.h"
#include "backend/constants.h"

typedef struct span {
    size_t row;
    int index, count; /* among the row's spans; its columns */
} span;

SPAN_FUNCTION float *row_of(matrix_view m, size_t row) {
    return m.values + row * m.stride;
}

SPAN_FUNCTION float *values_of(matrix_view m, span at) {
    return m.values ? row_of(m, at.row) + (size_t)at.index * at.count : m.values;
}

SPAN_FUNCTION float larger(float a, float b) {
    return a > b ? a : b;
}

/* NaN passes through. */
SPAN_FUNCTION float at_most(float x, float limit) {
    return x > limit ? limit : x;
}

SPAN_FUNCTION void combine_span(const combine_job *job, span at) {
    float *out = values_of(job->out, at);
    const float *a = values_of(job->a, at), *b = values_of(job->b, at);
    const float factor = job->b_by_span ? job->factor * row_of(job->b, at.row)[at.index] : job->factor;
    const bool adds = job->adds;
    if (!a)
        EACH (j, at.count)
            out[j] = adds ? out[j] + factor : factor;
    else if (b && !job->b_by_span)
        EACH (j, at.count)
            out[j] = adds ? out[j] + factor * a[j] * b[j] : factor * a[j] * b[j];
    else
        EACH (j, at.count)
            out[j] = adds ? out[j] + factor * a[j] : factor * a[j];
}

SPAN_FUNCTION void dot_span(const dot_job *job, span at) {
    const float *a = values_of(job->a, at), *b = values_of(job->b, at), *c = values_of(job->c, at);
    float sum = 0, *out = row_of(job->out, at.row) + at.index;
    if (c)
        EACH_SUM (j, at.count, sum)
            sum += a[j] * b[j] * c[j];
    else
        EACH_SUM (j, at.count, sum)
            sum += a[j] * b[j];
    sum = job->factor * team_sum(sum);
    EACH (j, 1)
        out[j] = job->adds ? out[j] + sum : sum;
}

SPAN_FUNCTION void gather_span(const gather_job *job, span at) {
    float *out = values_of(job->out, at);
    const int32_t row = job->rows ? job->rows[at.row] : (int32_t)at.row, *columns = job->columns;
    const float *in = row_of(job->in, row < 0 ? 0 : (size_t)row);
    if (row < 0)
        EACH (j, at.count)
            out[j] = 0;
    else if (job->symmetric)
        EACH (j, at.count)
            out[j] = columns[j] < row ? row_of(job->in, (size_t)columns[j])[row] : in[columns[j]];
    else if (columns)
        EACH (j, at.count)
            out[j] = in[columns[j]];
    else
        EACH (j, at.count)
            out[j] = in[j];
}

SPAN_FUNCTION void scatter_span(const scatter_job *job, span at) {
    if (job->rows[at.row] < 0)
        return;
    float *out = row_of(job->out, (size_t)job->rows[at.row]);
    const float *in = values_of(job->in, at);
    EACH (j, at.count)
        out[j] += in[j];
}

SPAN_FUNCTION void normalize_span(const normalize_job *job, span at) {
    float *out = values_of(job->out, at);
    const float *x = values_of(job->in, at), *g = values_of(job->gradient, at), share = 1 / (float)at.count;
    float mean = 0, squares = 0, common = 0, along = 0;
    if (job->centered) {
        EACH_SUM (j, at.count, mean)
            mean += x[j];
        mean = team_sum(mean) * share;
    }
    EACH_SUM (j, at.count, squares)
        squares += (x[j] - mean) * (x[j] - mean);
    const float scale = 1 / sqrtf(team_sum(squares) * share + job->epsilon);
    if (!g) {
        EACH (j, at.count)
            out[j] = (x[j] - mean) * scale;
        return;
    }
    EACH_SUM (j, at.count, common, along) {
        common += g[j];
        along += g[j] * (x[j] - mean);
    }
    common = job->centered ? team_sum(common) * share : 0;
    along = team_sum(along) * share * scale * scale;
    EACH (j, at.count)
        out[j] += scale * (g[j] - common - (x[j] - mean) * along);
}

SPAN_FUNCTION float logistic(float x) {
    return 1 / (1 + exponential(at_most(-x, 60)));
}

/* x * sigmoid(inner), or its slope. */
SPAN_FUNCTION float self_gated(float x, float inner, float inner_slope, bool slope) {
    float gate = logistic(inner);
    return slope ? gate + x * gate * (1 - gate) * inner_slope : x * gate;
}

SPAN_FUNCTION float limited(float x, float limit, bool slope) {
    return slope ? (fabsf(x) > limit ? 0.0f : 1.0f) : -at_most(-at_most(x, limit), limit);
}

SPAN_FUNCTION float evaluate(pointwise function, float x, bool slope) {
    switch (function) {
    case POINTWISE_SILU:
        return self_gated(x, x, 1, slope);
    case POINTWISE_GELU_TANH:
        return self_gated(x, x * (1.59576912f + 0.07135482f * x * x), 1.59576912f + 0.21406445f * x * x,
                          slope);
    case POINTWISE_GELU_ERF: {
        float below = 0.5f + 0.5f * erff(x * 0.70710678f);
        return slope ? below + x * 0.39894228f * exponential(-0.5f * x * x) : x * below;
    }
    case POINTWISE_SIGMOID:
        return slope ? logistic(x) * (1 - logistic(x)) : logistic(x);
    case POINTWISE_TANH:
        return slope ? 4 * logistic(2 * x) * (1 - logistic(2 * x)) : 2 * logistic(2 * x) - 1;
    case POINTWISE_SOFTPLUS:
        return slope ? logistic(x) : x > 20 ? x : log1pf(expf(x));
    case POINTWISE_CLAMPED_GATE:
        return slope && x > 7 ? 0 : self_gated(at_most(x, 7), 1.702f * at_most(x, 7), 1.702f, slope);
    case POINTWISE_CLAMPED_UP:
        return limited(x, 7, slope) + (slope ? 0.0f : 1.0f);
    case POINTWISE_LIMITED_GATE:
        return slope && x > SILU_LIMIT ? 0
                                       : self_gated(at_most(x, SILU_LIMIT), at_most(x, SILU_LIMIT), 1, slope);
    case POINTWISE_LIMITED_UP:
        return limited(x, SILU_LIMIT, slope);
    case POINTWISE_RECIPROCAL:
        return slope ? -1 / (x * x) : 1 / x;
    case POINTWISE_SIGNED_ROOT: {
        float root = sqrtf(larger(1e-6f, fabsf(x)));
        return slope ? (fabsf(x) < 1e-6f ? 0 : 0.5f / root) : x == 0 ? 0 : copysignf(root, x);
    }
    default:
        return slope && x > 0 ? 0 : exponential(at_most(x, 0));
    }
}

SPAN_FUNCTION void activate_by(const activate_job *job, span at, pointwise function) {
    float *out = values_of(job->out, at);
    const float *x = values_of(job->in, at), *times = values_of(job->times, at);
    const float *g = values_of(job->gradient, at);
    if (g && times)
        EACH (j, at.count)
            out[j] += g[j] * evaluate(function, x[j], true) * times[j];
    else if (g)
        EACH (j, at.count)
            out[j] += g[j] * evaluate(function, x[j], true);
    else if (times)
        EACH (j, at.count)
            out[j] = evaluate(function, x[j], false) * times[j];
    else
        EACH (j, at.count)
            out[j] = evaluate(function, x[j], false);
}

/* A loop becomes vectors only if its function is a constant. These are the ones that see wide rows. */
SPAN_FUNCTION void activate_span(const activate_job *job, span at) {
    switch (job->function) {
#define CASE(function)                                                                                       \
    case function:                                                                                           \
        activate_by(job, at, function);                                                                      \
        break;
        CASE(POINTWISE_SILU)
        CASE(POINTWISE_GELU_TANH)
        CASE(POINTWISE_SIGMOID)
        CASE(POINTWISE_TANH)
        CASE(POINTWISE_CLAMPED_GATE)
        CASE(POINTWISE_CLAMPED_UP)
        CASE(POINTWISE_LIMITED_GATE)
        CASE(POINTWISE_LIMITED_UP)
        CASE(POINTWISE_DECAY)
#undef CASE
    default:
        activate_by(job, at, job->function);
    }
}

SPAN_FUNCTION void rotate_pairs(const rotate_job *job, span at, int step, int apart) {
    const int pairs = (int)job->table.columns / 2;
    const float *cosines = row_of(job->table, at.row % job->table.rows), *sines = cosines + pairs;
    const float sign = job->backward ? -1.0f : 1.0f;
    float *head = values_of(job->values, at) + job->offset;
    EACH (i, pairs) {
        float x = head[i * step], y = head[i * step + apart];
        head[i * step] = x * cosines[i] - y * sign * sines[i];
        head[i * step + apart] = y * cosines[i] + x * sign * sines[i];
    }
}

SPAN_FUNCTION void rotate_span(const rotate_job *job, span at) {
    if (job->halves)
        rotate_pairs(job, at, 1, (int)job->table.columns / 2);
    else
        rotate_pairs(job, at, 2, 1);
}

SPAN_FUNCTION float largest_of(const float *x, int count) {
    float most = -INFINITY;
    EACH_MAX (j, count, most)
        most = larger(x[j], most);
    return team_max(most);
}

SPAN_FUNCTION void softmax_span(const softmax_job *job, span at) {
    float *x = values_of(job->values, at), *g = values_of(job->gradient, at), sum = 0;
    if (g) {
        EACH_SUM (j, at.count, sum)
            sum += x[j] * g[j];
        sum = team_sum(sum);
        EACH (j, at.count)
            g[j] = x[j] * (g[j] - sum);
        return;
    }
    const int end = job->causal ? (int)(at.row % (size_t)at.count) + 1 : at.count;
    const int first = job->window && job->window < end ? end - job->window : 0;
    float *seen = x + first;
    const float most = larger(job->sink, largest_of(seen, end - first));
    EACH_SUM (j, end - first, sum) {
        seen[j] = exponential(seen[j] - most);
        sum += seen[j];
    }
    const float scale = 1 / (team_sum(sum) + exponential(job->sink - most));
    EACH (j, end - first)
        seen[j] *= scale;
    EACH (j, first)
        x[j] = 0;
    EACH (j, at.count - end)
        x[end + j] = 0;
}

SPAN_FUNCTION void narrow_span(const narrow_job *job, span at) {
    const float *x = values_of(job->in, at), rounder = 0x1.8p23f;
    float *out = values_of(job->out, at), most = 1e-30f;
    EACH_MAX (j, at.count, most)
        most = larger(fabsf(x[j]), most);
    const float step = team_max(most) / 127, inverse = 1 / step;
    EACH (j, at.count)
        out[j] = (x[j] * inverse + rounder - rounder) * step;
}

/* A logit less this is a log-probability. */
SPAN_FUNCTION float log_partition(const float *logits, int count) {
    const float most = largest_of(logits, count);
    float sum = 0;
    EACH_SUM (j, count, sum)
        sum += exponential(logits[j] - most);
    return most + logf(team_sum(sum));
}

SPAN_FUNCTION void divergence_span(const divergence_job *job, span at) {
    const float *teacher = values_of(job->teacher, at), *logits = values_of(job->logits, at);
    const float p_shift = log_partition(teacher, at.count), q_shift = log_partition(logits, at.count);
    const float factor = job->factor;
    float *g = values_of(job->gradient, at), sum = 0;
    /* Adding q - p changes no sum, but cancels the rounding of the two shifts. */
    EACH_SUM (j, at.count, sum) {
        float log_p = teacher[j] - p_shift, log_q = logits[j] - q_shift;
        float p = exponential(log_p), excess = exponential(log_q) - p;
        sum += p * (log_p - log_q) + excess;
        if (g)
            g[j] = factor * excess;
    }
    sum = team_sum(sum);
    EACH (j, 1)
        row_of(job->out, at.row)[j] = sum;
}

/* The top bit of MurmurHash3's finalizer. */
SPAN_FUNCTION float random_sign(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x >> 31 ? -1.0f : 1.0f;
}

/* With u = sqrt(p) * random signs, u - p * sum(u) has the covariance diag(p) - p p'. */
SPAN_FUNCTION void sketch_span(const sketch_job *job, span at) {
    const float *logits = values_of(job->logits, at), shift = log_partition(logits, at.count);
    const float factor = *row_of(job->factors, at.row);
    const uint32_t seed = (uint32_t)(job->first_row + at.row + 1) * 0x9e3779b9u;
    float *out = values_of(job->out, at), sum = 0;
    EACH_SUM (j, at.count, sum) {
        out[j] = exponential(0.5f * (logits[j] - shift)) * random_sign(seed ^ (uint32_t)j * 0x2545f491u);
        sum += out[j];
    }
    sum = team_sum(sum);
    EACH (j, at.count)
        out[j] = factor * (out[j] - out[j] * out[j] * sum);
}
