/* Which tokens of an imported tokenizer are BOS, EOS, padding and so on. */
#pragma once

#include "tokenizer/draft.h"

/* The text of a setting such as eos_token, which is a string or an object with a "content". */
meta_string role_text(const json_t *setting);

/* Sets the ids of the special tokens, and the texts that a chat template gets for them. */
void roles_store(draft *d, const folder_settings *settings);
/* Then sets the tokens that end a reply. `folders` is for messages. */
bool roles_store_ends(draft *d, const folder_settings *settings, tokenizer_folders folders, error *err);
