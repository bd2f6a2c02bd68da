#include "convert/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

struct pattern {
    pcre2_code *code;
    pcre2_match_data *match;
};

pattern *pattern_compile(const char *text, error *err) {
    int cause;
    PCRE2_SIZE at;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, &cause, &at, NULL);
    if (!code) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(cause, reason, sizeof reason);
        fail_as(err, ERROR_USAGE, "'%s' is not a regular expression: %s", text, (const char *)reason);
        return NULL;
    }
    pattern *compiled = malloc(sizeof *compiled);
    pcre2_match_data *match = compiled ? pcre2_match_data_create(1, NULL) : NULL;
    if (!match) {
        pcre2_code_free(code);
        free(compiled);
        fail_memory(err);
        return NULL;
    }
    *compiled = (pattern){code, match};
    return compiled;
}

void pattern_free(pattern *compiled) {
    if (!compiled)
        return;
    pcre2_match_data_free(compiled->match);
    pcre2_code_free(compiled->code);
    free(compiled);
}

bool pattern_finds(const pattern *compiled, const char *name) {
    return pcre2_match(compiled->code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, compiled->match,
                       NULL) >= 0;
}
