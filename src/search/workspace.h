/* The folder of one `ingot auto`, and the text and teacher that all its candidates share. Every file in it
 * appears whole, so a later run resumes by using what is there. */
#pragma once

#include "base/json.h"
#include "corpus/sequences.h"
#include "eval/teacher/file.h"

typedef struct workspace_request {
    const char *const *corpora; /* with none, the model writes its own */
    size_t corpus_count;
    int evaluation_tokens;
    int calibration_tokens; /* 0: as the folder's run began, or else the default */
    bool calibrates, corpus_only;
} workspace_request;

/* A zeroed one is closed. */
typedef struct workspace {
    const char *folder;
    json_t *source_files; /* as they were when the run began: see source_files.h */
    teacher targets;
    calibration_text text; /* without tokens if there is to be no calibration, or can be none */
    window_list fitted;    /* the windows of that text, less what is held out */
    error no_text;         /* then why there can be none, or an empty message */
    arena mem;
} workspace;

/* `w` is zeroed but for its folder and any paths. Settles the request's defaults, and makes whatever is
 * missing. Fails if the folder holds other work. Close it whether this succeeds or not. */
bool workspace_open(workspace *w, workspace_request *request, const reference *ref, error *err);
void workspace_close(workspace *w);

/* The path of NAME and ENDING in the folder. NULL, with *err set, if memory runs out. */
const char *workspace_path(workspace *w, const char *name, const char *ending, error *err);
