/* Numbers within a pattern or a grammar. Both readers move *at past what they read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Decimal digits, if there are any. A count too large to hold becomes the largest that is not UNBOUNDED. */
bool read_count(const char **at, const char *end, uint32_t *count);
/* Exactly `digits` hexadecimal digits; -1 if they are not there or are far past any code point. */
int32_t read_hex(const char **at, const char *end, int digits);
