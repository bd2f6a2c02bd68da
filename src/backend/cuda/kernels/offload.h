/* The kernels for matrices that stay in host memory (offload.cu). */
#pragma once

#include "backend/cuda/kernels/routing.h"

BEGIN_C

#include "backend/offload/band_code.h"

/* The same panels of several matrices, as the CPU packs them: all first bands of one, and then its second. */
typedef struct band_run {
    const band_code *code;
    const uint8_t *from;
    int unit_bytes, row_units;
    int matrices, panels;
    int bands; /* that have any rows, in each matrix */
} band_run;

/* Writes those bands' rows as their file holds them, one after another. */
void launch_restore(const gpu *on, const band_run *run, uint8_t *out);

typedef struct posted_route {
    int32_t expert;
    float weight;
} posted_route;

/* Pointers to the host are those of offload/handoff.h. */
typedef struct posting {
    int rows, width, ticket;
    const half_bits *operand;
    routing routed; /* needs only its scores; zero for a dense op */
    float *inputs;  /* on the host; NULL if only the routes are wanted */
    posted_route *routes;
    int *posted;
} posting;

void launch_post(const gpu *on, const posting *work);
/* Waits until `*answered` has reached the ticket, and then stores or adds the host's `count` results. */
void launch_collect(const gpu *on, const int *answered, int ticket, const float *results, int rows, int width,
                    int stride, float *out, bool adds);

/* `places` has a number for each expert. Copies the routing's groups, with the slot of each set to its
 * expert's place less `first`; those whose slot is not within `count` become empty. */
void launch_select_groups(const gpu *on, const routing *work, const int32_t *places, int first, int count,
                          row_group *out);
/* Makes launch_combine() leave out the experts whose place is negative. */
void launch_drop_routes(const gpu *on, const routing *work, const int32_t *places);

END_C
