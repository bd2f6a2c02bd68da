/* A checkpoint's n-gram table: its rows, in one tensor or in numbered shards, and the lists of its hash. */
#pragma once

#include "convert/checkpoint.h"
#include "model/shape.h"

/* Fills in the shape's rows and lists, and marks the tensors that it takes in `used`. Returns the shards in
 * order, which live in `mem`. None but the last is shorter than the first. */
const stored_matrix *ngram_table_open(const safetensors *set, model_shape *shape, bool *used, arena *mem,
                                      error *err);
