/* What makes llama.cpp compute something that we do not implement. */
#pragma once

#include "model/family.h"

/* Fails, naming the key, if the file has one with a value that changes the result. */
bool unsupported_check_keys(const metadata *meta, const family *fam, error *err);
