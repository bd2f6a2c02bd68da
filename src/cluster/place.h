/* Where a split's files are: in a folder, or in the model's repository on the hub. */
#pragma once

#include "cluster/manifest.h"
#include "hub/hub.h"

#define SHARDS_FOLDER "shards"
#define STAGE_NAME_FORMAT "stage-%05d%s"
#define STAGE_WEIGHTS ".gguf"
#define STAGE_MANIFEST ".json"

typedef struct split_place {
    const char *folder; /* that holds the stages; NULL on the hub */
    hub_reference repository;
    assignment wanted; /* as far as the operand tells; `count` is 0 */
} split_place;

/* Whether a path is a folder that `ingot split` wrote, or the folder of one split inside it. */
bool place_is_split_folder(const char *path);
/* `operand` is such a folder or the hf:// reference of the whole model. `split_id` may be NULL for a folder's
 * only split, or for the one that the reference gives. Nothing is downloaded. */
bool place_find(split_place *out, const char *operand, const char *split_id, arena *mem, error *err);
/* The path of a stage's STAGE_WEIGHTS or STAGE_MANIFEST, downloaded if need be. ERROR_NOT_FOUND if there is
 * none. */
const char *place_fetch(const split_place *place, int index, const char *ending, arena *mem, error *err);
bool place_read_manifest(manifest *out, const split_place *place, int index, arena *mem, error *err);

/* The highest index among the stage files with this ending in a folder, or -1. */
int place_last_stage(const char *folder, const char *ending);
