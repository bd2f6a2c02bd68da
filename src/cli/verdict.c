#include "cli/verdict.h"

#include <stdio.h>

#include "base/spelling.h"
#include "cli/console.h"
#include "eval/contract/receipt.h"
#include "eval/contract/selection.h"

static void print_member(const json_t *object, const char *key) {
    const json_t *text = json_member(object, key);
    console_print_untrusted(json_string_value(text), json_string_length(text));
}

void verdict_print_reasons(const json_t *reasons) {
    for (size_t i = 0; i < json_array_size(reasons); i++) {
        printf("          %s: ", json_member_string(json_array_get(reasons, i), "code"));
        print_member(json_array_get(reasons, i), "message");
        putchar('\n');
    }
}

static void print_candidate(const json_t *c) {
    char size[16], spread[SPREAD_SIZE];
    if (json_member(c, "rank"))
        printf("%-8d", (int)json_integer_value(json_member(c, "rank")));
    else
        printf("rejected");
    char kl[32] = "-";
    if (json_member(c, "kl_mean"))
        snprintf(kl, sizeof kl, "%.5f", json_member_number(c, "kl_mean"));
    printf(" %10s %10s %10.1f%-20s %10.3f s  ",
           format_size((uint64_t)json_integer_value(json_member(c, "bytes")), size), kl,
           json_member_number(c, "tokens_per_second"),
           receipt_format_spread(json_member(c, "tokens_per_second_range"), 1, spread),
           json_member_number(c, "first_token_seconds"));
    print_member(c, "artifact");
    putchar('\n');
    verdict_print_reasons(json_member(c, "reasons"));
}

static void print_table(const json_t *verdict) {
    const json_t *candidates = json_member(verdict, "candidates"), *winner = json_member(verdict, "winner");
    printf("%-8s %10s %10s %10s%-20s %12s  %s\n", "rank", "size", "mean KL", "tokens/s", " (all runs)",
           "first token", "file");
    for (size_t i = 0; i < json_array_size(candidates); i++)
        print_candidate(json_array_get(candidates, i));
    if (!winner)
        return;
    printf("\nwinner in %s: ", json_member_string(verdict, "primary"));
    print_member(winner, "artifact");
    putchar('\n');
}

bool verdict_report(json_t *verdict, bool as_json, error *err) {
    if (!as_json)
        print_table(verdict);
    bool ok = !as_json || console_print_json(json_incref(verdict), err);
    fflush(stdout);
    return ok && selection_check_winner(verdict, err);
}
