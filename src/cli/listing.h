/* Tensors and metadata as commands show them. Whatever is printed from a file is escaped. */
#pragma once

#include "format/metadata_json.h"
#include "format/tensor.h"

void print_name(const char *name);
/* "q4_k 576 x 1536" */
void print_layout(const tensor *t);
/* A line of a table: type, shape, size and name. */
void print_tensor(const tensor *t);
/* Prints the beginning of a value as JSON, and releases it. */
void print_excerpt(json_t *value);
/* Its type and the beginning of its value. */
void print_entry(const meta_entry *entry);

/* Both give JSON's null for NULL. A long array is cut short, and `count` has its length. */
json_t *tensor_json(const tensor *t);
json_t *entry_json(const meta_entry *entry);
