/* The built-in text that is mixed into a calibration, so that a file does not fit one kind of text at the
 * cost of the others. */
#pragma once

#include <stddef.h>

typedef enum text_kind {
    KIND_CORPUS, /* the user's, or what the model wrote; all the others are built in */
    KIND_PROSE,
    KIND_CODE,
    KIND_CHAT,
    KIND_TOOLS,
    KIND_MATH,
    KIND_LANGUAGES,
    TEXT_KINDS,
} text_kind;

/* The parts of a document of KIND_TOOLS. The function and the arguments are JSON. */
enum {
    TOOL_FUNCTION,
    TOOL_REQUEST,
    TOOL_ARGUMENTS,
    TOOL_RESULT,
    TOOL_ANSWER,
    DOCUMENT_PARTS,
};

/* A text has one part, and a chat one for each turn, starting with the user's. */
typedef struct varied_document {
    const char *parts[DOCUMENT_PARTS];
} varied_document;

/* A short calibration uses only the first documents, so those differ the most. */
typedef struct document_list {
    const varied_document *items;
    size_t count;
} document_list;

typedef struct varied_kind {
    const char *name;
    size_t weight;      /* its share of the tokens, while it has more to give */
    size_t least_piece; /* tokens; rather than cut documents shorter, fewer are used */
    document_list fitted, held_out;
} varied_kind;

extern const varied_kind varied_kinds[TEXT_KINDS];
