/* The licence and the base models that the header of a Hugging Face model's README.md names. */
#pragma once

#include "convert/source.h"

#define LICENSE_KEY "general.license"
#define LICENSE_NAME_KEY "general.license.name"
#define LICENSE_LINK_KEY "general.license.link"
#define BASE_MODEL_COUNT_KEY "general.base_model.count"

/* Downloads a repository's card, which running a model does not need. A failure is only a warning. */
void model_card_fetch(const model_source *origin);

/* Sets the general.license and general.base_model keys from the cards of the model and of its adapter. A card
 * that is missing, or has no header, sets none. */
void model_card_import(metadata *meta, const source *src);

/* The ORG/NAME of one of the base models that `meta` names, or NULL. */
const char *model_card_base_model(const metadata *meta, size_t index);
