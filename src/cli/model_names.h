/* The names under which models are served: of one that was given, and of those that lie in a folder. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"

/* NULL without memory. */
const char *model_default_name(const char *operand, arena *mem);
/* In Unicode's NFC, as people type it: macOS stores an accent apart from its letter. NULL without memory. */
const char *model_composed_name(const char *name, arena *mem);

typedef struct found_model {
    const char *name, *path;
} found_model;

typedef ARRAY(found_model) found_models;

/* Appends the folder's GGUFs, and for each subfolder either its GGUFs or itself, if it is a Hugging Face
 * model. A subfolder with one model gives that its name. No file is opened. */
bool models_find_in_folder(found_models *out, const char *folder, arena *mem, error *err);
