/* Changing a GGUF's metadata. The tensors' bytes, order and alignment stay as they are. */
#pragma once

#include "format/gguf.h"

/* Applies KEY=TYPE:VALUE, or KEY=VALUE to a key that exists, which then keeps its type. An array's type ends
 * in
 * [] and its value is JSON. Mistakes are ERROR_USAGE. */
bool patch_set(metadata *meta, const char *assignment, error *err);
bool patch_remove(metadata *meta, const char *key, error *err);
/* Stores a Jinja file as the chat template. Unless `force`, it must compile. */
bool patch_chat_template(metadata *meta, const char *path, bool force, error *err);

/* Writes the model with file->meta as it now is. With `output` NULL or the file itself, the file is replaced:
 * of a split model, only the first part. Any other output is one whole file. */
bool patch_save(const gguf *file, const char *output, error *err);
