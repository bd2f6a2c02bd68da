/* The chat template for a checkpoint that was published without one. */
#pragma once

#include "format/metadata.h"

/* If the metadata has no template, sets the one that the folder's family may have. `folder` may be NULL. */
void supply_template(metadata *meta, const char *folder);
