/* What the two caches hold: the hub's downloads (hub/cache.h), our conversions (resolve.c) and what
 * calibrations resume from (calibrate/resume.h). */
#pragma once

#include "base/buffer.h"
#include "base/folder.h"
#include "hub/shared_blobs.h"

typedef enum stored_kind {
    STORED_DOWNLOAD,    /* a repository's folder, with all its revisions */
    STORED_CONVERSION,  /* one GGUF */
    STORED_CALIBRATION, /* the work of unfinished calibrations, all as one */
    STORED_KINDS,
} stored_kind;

typedef struct stored_model {
    stored_kind kind;
    const char *name; /* org/repo; a conversion has its source's name and :quant */
    const char *path;
    folder_usage usage;
    uint64_t shared_bytes; /* the part of `usage` that lies in huggingface_hub's shared blobs */
    bool is_orphans; /* it stands for the shared blobs that no repository uses, and `path` is their folder */
} stored_model;

/* A zeroed one is closed. */
typedef struct inventory {
    const char *folders[STORED_KINDS];
    ARRAY(stored_model) models; /* sorted by name */
    shared_blobs shared;
    arena mem;
} inventory;

/* Close it whether this succeeds or not. */
bool inventory_open(inventory *out, error *err);
void inventory_close(inventory *self);
/* A shared blob counts once. */
uint64_t inventory_size(const inventory *self, stored_kind kind);

/* Whether `word` is its name, its path, or the name of what it was converted from. */
bool stored_is_named(const stored_model *model, const char *word);
/* Fails with ERROR_BUSY while another process is writing it, or a server lists it. */
bool stored_remove(const inventory *self, const stored_model *model, error *err);
/* Hashes every file of a download. A conversion has no stored hash, so only its layout is checked. */
bool stored_verify(const stored_model *model, error *err);
