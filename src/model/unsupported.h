/* What makes llama.cpp compute something that we do not implement. */
#pragma once

#include "model/family.h"

/* Fails, naming the key, if the file has one with a value that changes the result. */
bool unsupported_check_keys(const metadata *meta, const family *fam, error *err);
/* The same for a checkpoint's folder, where a file beside config.json says it. */
bool unsupported_check_folder(const char *folder, error *err);
