/* Terms for members that come in any order. As a plain grammar, n members would need 2^n rules; here the term
 * carries the set of those that came. */
#pragma once

#include "grammar/term.h"

/* No member may match the empty text or be TERM_DEAD. The list's arrays must be in the tables' arena. */
term term_members(term_store *store, member_list list);
term members_unfold(term_store *store, term_node node);
