/* GBNF, the grammar notation of llama.cpp. */
#pragma once

#include "grammar/term.h"
#include "tokenizer/tokenizer.h"

/* TERM_DEAD on failure, after which the store is of no use. */
term gbnf_compile(term_store *store, const char *text, size_t size, const tokenizer *tok, error *err);
