/* The small files of an MLX folder: its configuration, tokenizer and provenance. */
#pragma once

#include "base/atomic_folder.h"
#include "convert/provenance.h"
#include "quant/affine.h"

/* The hashes of `inputs` must be done. */
bool mlx_write_settings(atomic_folder *folder, const provenance *inputs, affine_layout layout, error *err);
