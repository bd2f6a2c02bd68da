#include "grammar/digits.h"

#include <ctype.h>

#include "base/util.h"
#include "grammar/dfa.h"

bool read_count(const char **at, const char *end, uint32_t *count) {
    const char *start = *at;
    uint64_t value = 0;
    for (; *at < end && isdigit((uint8_t) * *at); ++*at)
        value = MIN(value * 10 + (uint64_t)(**at - '0'), UNBOUNDED - 1);
    if (*at > start)
        *count = (uint32_t)value;
    return *at > start;
}

int32_t read_hex(const char **at, const char *end, int digits) {
    int32_t value = 0;
    for (int i = 0; i < digits; i++) {
        int c = i < end - *at ? (*at)[i] : 0, letter = c | 0x20;
        bool is_digit = c >= '0' && c <= '9';
        if ((!is_digit && (letter < 'a' || letter > 'f')) || value > CODE_LAST)
            return -1;
        value = value * 16 + (is_digit ? c - '0' : letter - 'a' + 10);
    }
    *at += digits;
    return value;
}
