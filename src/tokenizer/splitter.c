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
#define WORD_OF(upper, lower, ending) LEAD upper "*" lower "+" ending "|" LEAD upper "+" lower "*" ending
#define CASED_WORD(ending) WORD_OF(UPPER, LOWER, ending)
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define THREE_DIGIT_PATTERN WORD "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n]*|" SPACES
#define O200K_PATTERN CASED_WORD(CONTRACTION "?") "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n/]*|" SPACES
#define KIMI_OF(han, upper, lower)                                                                           \
    "[" han "]+|" WORD_OF(upper, lower, CONTRACTION "?") "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n]*|" SPACES
#define KIMI_PATTERN                                                                                         \
    KIMI_OF("\\p{Han}", "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]",                                 \
            "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]")
#define TEKKEN_OF(number) CASED_WORD("") "|" number "|" SYMBOLS "[\\r\\n/]*|" SPACES
#define TEKKEN_THOUSANDS TEKKEN_OF("\\p{N}{1,3}(?=(?:\\p{N}{3})*(?!\\p{N}))|\\p{N}{1,2}")
#define TRAILING_SPACES "\\s+$"
#define DEEPSEEK_CJK "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
#define DEEPSEEK_LETTERS                                                                                     \
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"             \
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"        \
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"            \
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"            \
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"              \
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"      \
    "\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"               \
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"        \
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"            \
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"                      \
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"                   \
    "\U0001e900-\U0001e943"

/* Patterns come from here and never from a file. They repeat only single characters, so matching needs no
 * stack, and each alternative backtracks over a run at most once, so time is linear. */
static const pre_tokenizer known[] = {
    {"gpt-2", "phi-2 mpt olmo jais exaone4 trillion granite-docling mellum gigachat modern-bert",
     .patterns = {PATTERN_BYTE_LEVEL}},
    {"roberta-bpe", "", .patterns = {PATTERN_BYTE_LEVEL}, .add_separator = true, .only_read = true},
    {"smollm", "starcoder refact command-r codeshell exaone minerva-7b",
     .patterns = {PATTERN_DIGIT, PATTERN_BYTE_LEVEL}},
    {"llama-bpe", "llama3 llama-v3 falcon3 falcon-h1 lfm2", .patterns = {THREE_DIGIT_PATTERN},
     .ignore_merges = true, .add_bos = true},
    {"dbrx", "smaug-bpe chatglm-bpe", .patterns = {THREE_DIGIT_PATTERN}},
    {"glm4", "glm5", .patterns = {THREE_DIGIT_PATTERN}, .ignore_merges = true},
    {"qwen2", "deepseek-r1-qwen stablelm2 f2llmv2 megrez hunyuan grok-2 solar-open",
     .patterns = {WORD "|\\p{N}|" SYMBOLS "[\\r\\n]*|" SPACES}},
    {"qwen35", "",
     .patterns = {CONTRACTION "|" LEAD
                              "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES}},
    {"tekken", "pixtral", .patterns = {TEKKEN_OF("\\p{N}")}, .ignore_merges = true, .add_bos = true},
    {"tekken-num3", "", .patterns = {TEKKEN_THOUSANDS}, .ignore_merges = true, .add_bos = true},
    {"gpt-4o", "llama4 minimax-m2", .patterns = {O200K_PATTERN}},
    {"granite-embed-multi-97m", "", .patterns = {O200K_PATTERN}, .ignore_merges = true, .only_read = true},
    {"kimi-k2", "", .patterns = {KIMI_PATTERN}, .ignore_merges = true},
    {"seed-coder", "", .patterns = {WORD "|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\\r\\n]+|" SPACES}},
    {"deepseek-v3", "joyai-llm hunyuan-dense",
     .patterns = {"\\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
                  ("[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|"
                   "[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES)}},
    {"deepseek-llm", "",
     .patterns = {"[\\r\\n]", ("\\s?[" DEEPSEEK_LETTERS "]+"),
                  "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", TRAILING_SPACES,
                  DEEPSEEK_CJK, PATTERN_DIGIT}},
    {"deepseek-coder", "",
     .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_CJK, PATTERN_DIGIT}},
    {"falcon", "",
     .patterns = {PATTERN_PUNCTUATION, (PATTERN_BYTE_LEVEL), PATTERN_DIGIT_BYTES, "[0-9][0-9][0-9]"},
     .byte_stages = 2},
};

/* From 10.40 on, PCRE2's \p{Han} also takes the punctuation that is used with that script. */
#if PCRE2_MINOR >= 40
#define HAN "\\p{sc:Han}"
#else
#define HAN "\\p{Han}"
#endif
#define NEITHER_LETTER_NOR_MARK "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}"

/* The same language in a form that suits PCRE2. */
static const char *for_pcre2(const char *pattern) {
    /* It can't intersect classes, so each of these lists what it leaves out. */
    if (strcmp(pattern, KIMI_PATTERN) == 0)
        return KIMI_OF(HAN, "[^" HAN "\\p{Ll}" NEITHER_LETTER_NOR_MARK "]",
                       "[^" HAN "\\p{Lu}\\p{Lt}" NEITHER_LETTER_NOR_MARK "]");
    /* These two look to the end of a run of digits or spaces. Doing so only at its start keeps time linear.
     */
    if (strcmp(pattern, TEKKEN_THOUSANDS) == 0)
        return TEKKEN_OF("(?<=\\p{N})\\p{N}{3}|\\p{N}{1,3}(?=(?:\\p{N}{3})*+(?!\\p{N}))");
    return strcmp(pattern, TRAILING_SPACES) == 0 ? "(?<!\\s)\\s++\\z" : pattern;
}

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

const pre_tokenizer *pre_tokenizer_matching(const pre_tokenizer *wanted) {
    const pre_tokenizer *best = NULL;
    for (const pre_tokenizer *pre = known; pre < known + COUNT_OF(known); pre++) {
        bool same = !pre->only_read && pre->byte_stages == wanted->byte_stages;
        for (int i = 0; i < SPLIT_STAGES; i++)
            same = same && same_pattern(pre->patterns[i], wanted->patterns[i]);
        if (same && pre->ignore_merges == wanted->ignore_merges)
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

static bool add_stage(splitter *split, const char *pattern, bool on_bytes, error *err) {
    buffer source = {0};
    spell_out_spaces(&source, for_pcre2(pattern));
    if (!buffer_ok(&source, err)) {
        buffer_free(&source);
        return false;
    }
    int cause;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)source.data, source.size,
                                     on_bytes ? 0 : PCRE2_UTF | PCRE2_UCP, &cause, &offset, NULL);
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
    int count = 0;
    while (count < SPLIT_STAGES && pre->patterns[count])
        count++;
    for (int i = 0; ok && i < count; i++)
        ok = add_stage(split, pre->patterns[i], i >= count - pre->byte_stages, err);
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
