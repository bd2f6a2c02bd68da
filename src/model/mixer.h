/* A mixer is the part of a layer that lets tokens affect each other. Each kind has one file in mixers/, with
 * this description, the function that emits it, and any extents that only its tensors have. */
#pragma once

#include "model/shape.h"

struct mixer {
    const char *layer_type; /* its name in a config's layer_types */
    /* Fails on sizes that are out of range or inconsistent. */
    bool (*check)(const model_shape *shape, const layer_spec *layer, error *err);
    /* The layer's op with its sizes but without its weights, which is enough to tell what it keeps of a
     * sequence. */
    op (*outline)(const model_shape *shape, const layer_spec *layer);
};

extern const mixer attention_mixer;
