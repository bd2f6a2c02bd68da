/* A source's hash covers every file that may be read, such as a vocab.json that tokenizer.json makes
 * needless. So that such a file can appear without ending a run, a workspace lists the files that it began
 * with. */
#pragma once

#include "base/json.h"
#include "convert/reference.h"
#include "convert/source.h"

/* The names of the model's and the adapter's files, and a hash of the metadata that they gave. */
json_t *source_files_describe(const reference *ref, error *err);

/* `now` and `earlier` are such descriptions. If they have the same metadata, no file that is new was read,
 * and *identity is computed again without those. */
bool source_files_identify(const reference *ref, const json_t *now, const json_t *earlier, digest *identity,
                           error *err);

/* Leaves the new files out of what a conversion records, so that it names the source that the teacher does.
 */
void source_files_narrow(source *src, const json_t *earlier);
