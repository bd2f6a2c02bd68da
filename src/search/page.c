#include "search/page.h"

#include <string.h>

#include "base/atomic_file.h"
#include "base/spelling.h"
#include "base/util.h"
#include "eval/contract/receipt.h"
#include "search/plot.h"

static const char style[] =
    ":root{color-scheme:light dark;--line:#8884;--winner:#15884a;--passed:#3573d9;--rejected:#cc5430}\n"
    "body{font:15px/1.5 system-ui,sans-serif;max-width:66rem;margin:2rem auto;padding:0 1rem}\n"
    "h1{font-size:1.6rem}h2{font-size:1.15rem;margin-top:2rem}code,pre{font-size:.85rem}\n"
    ".winner{color:var(--winner)}.passed{color:var(--passed)}.rejected{color:var(--rejected)}\n"
    ".plots{display:flex;flex-wrap:wrap;gap:1.5rem}figure{margin:0;flex:1 1 "
    "24rem}figcaption{font-weight:600}\n"
    "svg{width:100%}svg text{fill:currentColor}circle{fill:currentColor;stroke:currentColor}\n"
    ".rejected circle{fill:none;stroke-width:1.5}.grid{stroke:var(--line)}\n"
    ".limit{stroke:var(--rejected);stroke-dasharray:5 4}\n"
    ".wide{overflow-x:auto}table{border-collapse:collapse;width:100%;font-size:.9rem}\n"
    "th,td{padding:.35rem .6rem;border-bottom:1px solid var(--line);text-align:right;vertical-align:top}\n"
    "td{white-space:nowrap}tr>:first-child,.words{text-align:left}td.words{white-space:normal}\n";

/* One candidate of the verdict. */
typedef struct entry {
    const json_t *result;
    json_t *receipt;
    const char *name, *style;
} entry;

typedef struct page {
    buffer html;
    const contract *terms;
    entry entries[PLOT_MOST_MARKS];
    size_t count;
    arena mem;
} page;

static bool load_entries(page *p, const json_t *candidates, error *err) {
    for (; p->count < MIN(json_array_size(candidates), PLOT_MOST_MARKS); p->count++) {
        const json_t *result = json_array_get(candidates, p->count);
        const char *path = json_member_string(result, "receipt"), *file = file_base_name(path);
        entry next = {.result = result, .style = "rejected"};
        if (json_is_true(json_member(result, "passed")))
            next.style = p->count ? "passed" : "winner";
        next.name = arena_copy(&p->mem, file, strlen(file) - MIN(strlen(file), strlen(".receipt.json")));
        next.receipt = next.name ? receipt_read(path, err) : json_made(NULL, err);
        if (!next.receipt)
            return false;
        p->entries[p->count] = next;
    }
    return true;
}

static void put_summary(page *p, const json_t *notes) {
    buffer *out = &p->html;
    const entry *best = p->entries;
    const char *model_name = json_member_string(json_member(best->receipt, "source"), "name");
    buffer_puts(out, "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
                     "<meta name=\"viewport\" content=\"width=device-width\">\n<title>ingot auto: ");
    html_text(out, model_name);
    buffer_printf(out, "</title>\n<style>\n%s</style></head><body>\n<h1>", style);
    html_text(out, model_name);
    buffer_printf(out, "</h1>\n<p>%s <b class=\"%s\">",
                  json_member(best->result, "rank") ? "The fastest file that meets the contract is"
                                                    : "No file meets the contract. The nearest miss is",
                  best->style);
    html_text(out, best->name);
    char size[16];
    buffer_printf(out, "</b>: %s, mean KL %.5f, %.1f tokens/s in %s.</p>\n",
                  format_size((uint64_t)json_member_number(best->result, "bytes"), size),
                  json_member_number(best->result, "kl_mean"),
                  json_member_number(best->result, "tokens_per_second"), regime_names[p->terms->primary]);
    for (size_t i = 0; i < json_array_size(notes); i++) {
        buffer_puts(out, "<p class=\"rejected\">Note: ");
        html_text(out, json_string_value(json_array_get(notes, i)));
        buffer_puts(out, "</p>\n");
    }
}

static void put_plots(page *p) {
    mark by_size[PLOT_MOST_MARKS], by_speed[PLOT_MOST_MARKS];
    for (size_t i = 0; i < p->count; i++) {
        const entry *e = &p->entries[i];
        by_size[i] = by_speed[i] = (mark){json_member_number(e->result, "bytes") / 1e6,
                                          json_member_number(e->result, "kl_mean"), e->name, e->style};
        by_speed[i].x = json_member_number(e->result, "tokens_per_second");
    }
    axis kl = {"mean KL from the source (nats)", true, p->terms->gates[GATE_KL_MEAN].limit};
    axis speed = {"tokens/s", false, p->terms->regimes[p->terms->primary].min_tokens_per_second};
    buffer_puts(&p->html, "<div class=\"plots\">\n");
    plot_scatter(&p->html, "Size and quality", (axis){.title = "file size (MB)"}, kl, by_size, p->count);
    plot_scatter(&p->html, "Speed and quality", speed, kl, by_speed, p->count);
    buffer_puts(&p->html,
                "</div>\n<p>Lower is closer to the source. Dashed lines are the contract's limits, and "
                "hollow dots are rejected.</p>\n");
}

static void begin_table(page *p, const char *heading, const char *columns) {
    buffer_printf(&p->html, "<h2>%s</h2>\n<div class=\"wide\"><table>\n<tr>%s</tr>\n", heading, columns);
}

static void end_table(page *p) {
    buffer_puts(&p->html, "</table></div>\n");
}

static void begin_row(page *p, const entry *e) {
    buffer_printf(&p->html, "<tr><td class=\"%s\">", e->style);
    html_text(&p->html, e->name);
    buffer_puts(&p->html, "</td>");
}

/* Whether a candidate's fastest run was as fast as the winner's slowest. */
static bool is_within_spread(const page *p, const entry *e) {
    const json_t *fastest = json_array_get(json_member(e->result, "tokens_per_second_range"), 1);
    const json_t *slowest = json_array_get(json_member(p->entries->result, "tokens_per_second_range"), 0);
    return fastest && slowest && json_number_value(fastest) >= json_number_value(slowest);
}

static void put_outcome(page *p, const entry *e) {
    buffer *out = &p->html;
    const json_t *reasons = json_member(e->result, "reasons");
    const char *lost = json_member_string(e->result, "lost_because");
    if (lost)
        buffer_printf(out, "Meets the contract, but %s: %.1f tokens/s against the winner's %.1f.%s", lost,
                      json_member_number(e->result, "tokens_per_second"),
                      json_member_number(p->entries->result, "tokens_per_second"),
                      is_within_spread(p, e) ? " Their runs overlap, so that may be chance." : "");
    else if (!json_array_size(reasons))
        buffer_puts(out, "<b>Winner.</b>");
    for (size_t i = 0; i < json_array_size(reasons); i++) {
        buffer_printf(out, "<div><code>%s</code> ", json_member_string(json_array_get(reasons, i), "code"));
        html_text(out, json_member_string(json_array_get(reasons, i), "message"));
        buffer_puts(out, "</div>");
    }
}

static void put_outcomes(page *p) {
    begin_table(p, "Why each candidate won or lost",
                "<th>file</th><th>size</th><th class=\"words\">outcome</th>");
    for (const entry *e = p->entries; e < p->entries + p->count; e++) {
        char size[16];
        begin_row(p, e);
        buffer_printf(&p->html, "<td>%s</td><td class=\"words\">",
                      format_size((uint64_t)json_member_number(e->result, "bytes"), size));
        put_outcome(p, e);
        buffer_puts(&p->html, "</td></tr>\n");
    }
    end_table(p);
}

static void put_quality(page *p) {
    begin_table(p, "Quality",
                "<th>file</th><th>mean KL</th><th>p95</th><th>max</th><th>top-1</th><th>perplexity ratio</th>"
                "<th>hidden cosine</th><th>greedy exact</th><th>greedy prefix</th><th>leaked tokens</th>");
    for (const entry *e = p->entries; e < p->entries + p->count; e++) {
        const json_t *q = json_member(e->receipt, "quality");
        begin_row(p, e);
        buffer_printf(
            &p->html,
            "<td>%.5f ± %.5f</td><td>%.4f</td><td>%.3f</td><td>%.1f%%</td><td>%.4f</td><td>%.5f</td>"
            "<td>%.0f%%</td><td>%.0f%%</td><td>%.0f</td></tr>\n",
            json_member_number(q, "kl_mean"), json_member_number(q, "kl_standard_error"),
            json_member_number(q, "kl_p95"), json_member_number(q, "kl_max"),
            100 * json_member_number(q, "top1_agreement"), json_member_number(q, "perplexity_ratio"),
            json_member_number(q, "hidden_cosine"), 100 * json_member_number(q, "greedy_exact_match"),
            100 * json_member_number(q, "greedy_prefix_ratio"),
            json_member_number(json_member(e->receipt, "leakage"), "leaked_tokens"));
    }
    end_table(p);
}

static void put_speed(page *p) {
    begin_table(
        p, "Speed",
        "<th>file</th><th>regime</th><th>tokens/s</th><th>first token</th><th>peak memory</th><th>runs</th>");
    for (regime kind = 0; kind < REGIME_COUNT; kind++) {
        for (const entry *e = p->entries; e < p->entries + p->count; e++) {
            const json_t *list = json_member(e->receipt, "benchmarks");
            for (size_t i = 0; i < json_array_size(list); i++) {
                const json_t *b = json_array_get(list, i);
                char size[16], spreads[2][SPREAD_SIZE];
                if (regime_find(json_member_string(b, "regime")) != kind)
                    continue;
                begin_row(p, e);
                buffer_printf(
                    &p->html, "<td>%s</td><td>%.1f%s</td><td>%.3f s%s</td><td>%s</td><td>%.0f</td></tr>\n",
                    regime_names[kind], json_member_number(b, "tokens_per_second"),
                    receipt_format_spread(json_member(b, "tokens_per_second_range"), 1, spreads[0]),
                    json_member_number(b, "first_token_seconds"),
                    receipt_format_spread(json_member(b, "first_token_seconds_range"), 3, spreads[1]),
                    format_size((uint64_t)json_member_number(b, "peak_memory"), size),
                    json_member_number(b, "runs"));
            }
        }
    }
    end_table(p);
    buffer_puts(&p->html, "<p>Each timing is a median, with the least and the most in brackets.</p>\n");
}

static void put_json(page *p, const char *heading, const json_t *value) {
    buffer text = {0};
    if (value)
        json_write(&text, value, 2);
    buffer_printf(&p->html, "<h2>%s</h2>\n<pre class=\"wide\">", heading);
    html_text(&p->html, buffer_text(&text));
    buffer_puts(&p->html, "</pre>\n");
    p->html.failed |= text.failed;
    buffer_free(&text);
}

bool page_write(const char *path, const contract *terms, const json_t *verdict, const json_t *notes,
                error *err) {
    page p = {.terms = terms};
    bool ok = load_entries(&p, json_member(verdict, "candidates"), err) &&
              (p.count || fail(err, "%s: there is no candidate to report on", path));
    if (ok) {
        put_summary(&p, notes);
        put_plots(&p);
        put_outcomes(&p);
        put_quality(&p);
        put_speed(&p);
        put_json(&p, "Hardware", json_member(p.entries->receipt, "hardware"));
        put_json(&p, "Contract", terms->document);
        buffer_puts(&p.html, "</body></html>\n");
    }
    ok = ok && buffer_ok(&p.html, err) && atomic_file_save(path, p.html.data, p.html.size, 0666, err);
    for (size_t i = 0; i < p.count; i++)
        json_decref(p.entries[i].receipt);
    buffer_free(&p.html);
    arena_free(&p.mem);
    return ok;
}
