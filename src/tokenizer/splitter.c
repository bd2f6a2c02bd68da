#include "tokenizer/splitter.h"

#include <stdlib.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/buffer.h"
#include "base/util.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define WORD CONTRACTION "|" LEAD "\\p{L}+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_WORD(ending) LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define THREE_DIGIT_PATTERN WORD "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n]*|" SPACES

/* Patterns come from here and never from a file. They repeat only single characters, so matching needs no
 * stack, and each alternative backtracks over a run at most once, so time is linear. */
static const pre_tokenizer known[] = {
    {"gpt-2", "phi-2 mpt olmo jais roberta-bpe exaone4 trillion granite-docling mellum gigachat",
     .patterns = {PATTERN_BYTE_LEVEL}},
    {"smollm", "starcoder refact command-r codeshell exaone minerva-7b",
     .patterns = {PATTERN_DIGIT, PATTERN_BYTE_LEVEL}},
    {"llama-bpe", "llama3 llama-v3 falcon3 falcon-h1 lfm2", .patterns = {THREE_DIGIT_PATTERN},
     .ignore_merges = true, .add_bos = true},
    {"dbrx", "smaug-bpe chatglm-bpe", .patterns = {THREE_DIGIT_PATTERN}},
    {"glm4", "glm5", .patterns = {THREE_DIGIT_PATTERN}, .ignore_merges = true},
    {"qwen2", "deepseek-r1-qwen stablelm2 megrez hunyuan grok-2 solar-open",
     .patterns = {WORD "|\\p{N}|" SYMBOLS "[\\r\\n]*|" SPACES}},
    {"qwen35", "",
     .patterns = {CONTRACTION "|" LEAD
                              "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES}},
    {"tekken", "pixtral", .patterns = {CASED_WORD("") "|\\p{N}|" SYMBOLS "[\\r\\n/]*|" SPACES},
     .ignore_merges = true, .add_bos = true},
    {"gpt-4o", "llama4 minimax-m2",
     .patterns = {CASED_WORD(CONTRACTION "?") "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n/]*|" SPACES}},
    {"seed-coder", "", .patterns = {WORD "|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\\r\\n]+|" SPACES}},
    {"deepseek-v3", "hunyuan-dense",
     .patterns = {"\\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
                  ("[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|"
                   "[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES)}},
};

static bool lists_word(const char *list, const char *word) {
    while (*list) {
        size_t length = strcspn(list, " ");
        if (length == strlen(word) && memcmp(list, word, length) == 0)
            return true;
        list += length + (list[length] == ' ');
    }
    return false;
}

const pre_tokenizer *pre_tokenizer_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(known[i].name, name) == 0 || lists_word(known[i].aliases, name))
            return &known[i];
    return NULL;
}

/* Some tokenizer.json files have a literal CR or LF where our pattern has its backslash escape. */
static bool same_pattern(const char *ours, const char *theirs) {
    if (!ours || !theirs)
        return ours == theirs;
    for (; *theirs; theirs++) {
        const char *escape = *theirs == '\r' ? "\\r" : *theirs == '\n' ? "\\n" : NULL;
        size_t length = escape ? 2 : 1;
        if (strncmp(ours, escape ? escape : theirs, length) != 0)
            return false;
        ours += length;
    }
    return !*ours;
}

const pre_tokenizer *pre_tokenizer_matching(const char *const patterns[SPLIT_STAGES], bool ignore_merges) {
    const pre_tokenizer *best = NULL;
    for (const pre_tokenizer *pre = known; pre < known + COUNT_OF(known); pre++) {
        bool same = true;
        for (int i = 0; i < SPLIT_STAGES; i++)
            same = same && same_pattern(pre->patterns[i], patterns[i]);
        if (same && pre->ignore_merges == ignore_merges)
            return pre;
        if (same && !best)
            best = pre;
    }
    return best;
}

struct splitter {
    pcre2_code *stages[SPLIT_STAGES];
    int stage_count;
    pcre2_match_context *limits;
};

/* PCRE2's \s matches U+180E, which Unicode and `tokenizers` no longer count as a space. */
static void spell_out_spaces(buffer *out, const char *pattern) {
    static const char spaces[] = "\\t-\\r \\x{85}\\p{Z}";
    bool in_class = false;
    for (const char *c = pattern; *c; c++) {
        if (*c != '\\') {
            in_class = *c == '[' || (in_class && *c != ']');
            buffer_putc(out, *c);
        } else if (*++c == 's') {
            buffer_printf(out, in_class ? "%s" : "[%s]", spaces);
        } else if (*c == 'S') {
            buffer_printf(out, "[^%s]", spaces);
        } else {
            buffer_append(out, c - 1, 2);
        }
    }
}

static bool add_stage(splitter *split, const char *pattern, error *err) {
    buffer source = {0};
    spell_out_spaces(&source, pattern);
    if (!buffer_ok(&source, err)) {
        buffer_free(&source);
        return false;
    }
    int cause;
    size_t offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)source.data, source.size, PCRE2_UTF | PCRE2_UCP, &cause, &offset, NULL);
    buffer_free(&source);
    if (!code)
        return fail(err, "PCRE2 can't compile the pre-tokenizer (error %d); install one with Unicode support",
                    cause);
    /* Where there is no JIT, or no executable memory, the interpreter runs instead. */
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    split->stages[split->stage_count++] = code;
    return true;
}

splitter *splitter_create(const pre_tokenizer *pre, error *err) {
    splitter *split = calloc(1, sizeof *split);
    bool ok = (split && (split->limits = pcre2_match_context_create(NULL))) || fail_memory(err);
    for (int i = 0; ok && i < SPLIT_STAGES && pre->patterns[i]; i++)
        ok = add_stage(split, pre->patterns[i], err);
    if (!ok) {
        splitter_free(split);
        return NULL;
    }
    /* The default limit would refuse a run of some millions of spaces. */
    pcre2_set_match_limit(split->limits, UINT32_MAX);
    return split;
}

void splitter_free(splitter *split) {
    if (!split)
        return;
    for (int i = 0; i < split->stage_count; i++)
        pcre2_code_free(split->stages[i]);
    pcre2_match_context_free(split->limits);
    free(split);
}

typedef struct split_run {
    const splitter *split;
    pcre2_match_data *match;
    word_sink *sink;
    void *context;
} split_run;

static bool run_stage(const split_run *run, int stage, const char *text, size_t size) {
    if (size && stage == run->split->stage_count) {
        run->sink(run->context, text, size);
        return true;
    }
    const size_t *found = pcre2_get_ovector_pointer(run->match);
    for (size_t at = 0; at < size;) {
        int result = pcre2_match(run->split->stages[stage], (PCRE2_SPTR)text, size, at, PCRE2_NO_UTF_CHECK,
                                 run->match, run->split->limits);
        if (result < 0)
            return result == PCRE2_ERROR_NOMATCH && run_stage(run, stage + 1, text + at, size - at);
        size_t start = found[0], end = found[1];
        if (!run_stage(run, stage + 1, text + at, start - at) ||
            !run_stage(run, stage + 1, text + start, end - start))
            return false;
        at = end;
    }
    return true;
}

bool splitter_run(const splitter *split, const char *text, size_t size, word_sink *sink, void *context) {
    split_run run = {split, pcre2_match_data_create(1, NULL), sink, context};
    bool ok = run.match && run_stage(&run, 0, text, size);
    pcre2_match_data_free(run.match);
    return ok;
}
