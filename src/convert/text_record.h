/* The private record of the text that a file was calibrated on.
 *
 * A hash of a few tokens gives them away to anyone who tries guesses, so no model or importance matrix holds
 * one. Records are kept in ingot's cache, where uploading an output folder cannot publish them. A file holds
 * only the ids of its records, and an id is a hash of tensors. docs/internals/measuring.md has the layout. */
#pragma once

#include "base/sha256.h"
#include "format/gguf.h"

#define TEXT_RECORDS_KEY "ingot.text_records"

/* The hashes of a text's windows, which corpus/overlap.h defines. Release with free(list.items). */
typedef ARRAY(uint64_t) window_list;

/* A window's hash is the hashes of its two halves. */
static inline uint64_t window_hash_of(uint32_t first_half, uint32_t second_half) {
    return (uint64_t)first_half << 32 | second_half;
}

/* Stores a record with mode 0600. The model is of use without it, so a failure is only a warning. */
void text_record_save(const digest *id, const window_list *windows);
/* Adds an id to those in `meta`. NULL stands for a text of which there is no record. */
void text_record_name(metadata *meta, const digest *id);
/* Adds the ids that `from` holds. */
void text_record_name_all(metadata *meta, const metadata *from);

/* Version 0.1.0 wrote the hashes into the file itself. */
bool text_record_is_embedded(const metadata *meta);
void text_record_warn_if_embedded(const gguf *file);
/* Adds the ids of a file's records to `meta`, for a file that is made from it. Embedded hashes become a
 * record. */
bool text_record_inherit(metadata *meta, const gguf *file, error *err);
/* Moves embedded hashes out of an open file's metadata into a record, and drops the corpus's name. */
bool text_record_strip(gguf *file, error *err);

typedef enum text_knowledge {
    TEXT_NONE,     /* ingot made the file without calibration */
    TEXT_RECORDED, /* all its text is in records on this machine */
    TEXT_UNKNOWN,
} text_knowledge;

/* Appends the windows of all the text that a model is known to have been calibrated on. */
bool text_record_find(window_list *out, const metadata *meta, text_knowledge *knowledge, error *err);

bool text_record_has_magic(const char *path);
/* Appends the windows of one record. */
bool text_record_read(window_list *out, const char *path, error *err);
