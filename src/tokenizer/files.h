/* The files of a Hugging Face tokenizer, which may be spread over a model's folder and an adapter's. */
#pragma once

#include <stdbool.h>

typedef struct tokenizer_folders {
    const char *model;   /* NULL if the model is a GGUF */
    const char *adapter; /* NULL, or a folder whose files take the place of the model's */
} tokenizer_folders;

/* Whether the folder has a file such as tokenizer.json. `folder` may be NULL. */
bool tokenizer_has_vocabulary(const char *folder);
/* Whether it has tokenizer_config.json or special_tokens_map.json. `folder` may be NULL. */
bool tokenizer_has_settings(const char *folder);
/* The folder to read the named file from. Files that belong together come from the same folder. */
const char *tokenizer_folder_of(tokenizer_folders folders, const char *name);
