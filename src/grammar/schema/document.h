/* Places within a schema's document: where a $ref leads, and what path to show for a subschema. */
#pragma once

#include "base/json.h"
#include "grammar/interner.h"

/* Set the first field and both interners' `cost`, and zero the rest. */
typedef struct document {
    const json_t *root;
    interner ids;   /* from an $id, or "#" and an anchor, to its subschema */
    interner bases; /* from the address of a subschema with a $ref to the nearest one around it with an $id */
    bool indexed;
} document;

/* NULL if the reference in `schema` leads nowhere in this document. Nothing is ever fetched. */
const json_t *document_resolve(document *doc, const json_t *schema);
/* Appends a JSON pointer such as "#/properties/name"; false, with only "#", if the value is not there. */
bool document_path(const document *doc, const json_t *value, buffer *out);
/* Whether the document's draft is one that ignores the keywords beside a $ref. */
bool document_is_old_draft(const document *doc);
void document_free(document *doc);
