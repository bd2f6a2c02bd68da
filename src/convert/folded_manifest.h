/* A checkpoint's hadamard_packing.json, which lists the matrices that have a rotation folded into them. */
#pragma once

#include "convert/source.h"

/* If the folder has that file, stores what it says as the GGUF's keys. The tensors must be bound. */
bool source_import_folded(source *src, error *err);
