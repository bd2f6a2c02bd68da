/* The stored form of a tokenizer: what importing writes and loading reads. See docs/internals/convert.md. */
#pragma once

#define KEY_MODEL "tokenizer.ggml.model"
#define KEY_PRE "tokenizer.ggml.pre"
#define KEY_TOKENS "tokenizer.ggml.tokens"
#define KEY_KINDS "tokenizer.ggml.token_type"
#define KEY_SCORES "tokenizer.ggml.scores"
#define KEY_MERGES "tokenizer.ggml.merges"
#define KEY_BOS "tokenizer.ggml.bos_token_id"
#define KEY_EOS "tokenizer.ggml.eos_token_id"
#define KEY_EOT "tokenizer.ggml.eot_token_id"
#define KEY_EOM "tokenizer.ggml.eom_token_id"
#define KEY_UNKNOWN "tokenizer.ggml.unknown_token_id"
#define KEY_PADDING "tokenizer.ggml.padding_token_id"
#define KEY_SEPARATOR "tokenizer.ggml.seperator_token_id" /* GGUF's spelling */
#define KEY_MASK "tokenizer.ggml.mask_token_id"
#define KEY_ADD_BOS "tokenizer.ggml.add_bos_token"
#define KEY_ADD_EOS "tokenizer.ggml.add_eos_token"
#define KEY_ADD_SEPARATOR "tokenizer.ggml.add_sep_token"
#define KEY_ADD_SPACE "tokenizer.ggml.add_space_prefix"
#define KEY_SQUEEZE_SPACES "tokenizer.ggml.remove_extra_whitespaces"
#define KEY_CHARSMAP "tokenizer.ggml.precompiled_charsmap"
#define KEY_NFC "tokenizer.ggml.normalizer.nfc"
#define KEY_LOWERCASE "tokenizer.ggml.normalizer.lowercase"
#define KEY_STRIP_ACCENTS "tokenizer.ggml.normalizer.strip_accents"

#define KEY_ENDS "ingot.tokenizer.end_token_ids"
#define KEY_MATCHING "ingot.tokenizer.matching"
#define KEY_IGNORE_MERGES "ingot.tokenizer.ignore_merges"
#define KEY_PIECE_MERGES "ingot.tokenizer.merges"
#define KEY_PREPEND_SCHEME "ingot.tokenizer.prepend_scheme"
#define KEY_SPLIT_AT_SPACES "ingot.tokenizer.split_at_spaces"
#define KEY_SPLIT_WORDS "ingot.tokenizer.whitespace_split"
#define KEY_STRIP_RIGHT "ingot.tokenizer.strip_right"
#define KEY_LOWERCASE_FIRST "ingot.tokenizer.lowercase"
#define KEY_SPLIT_IDEOGRAPHS "ingot.tokenizer.split_ideographs"
/* Followed by a template variable's name, such as pad_token. Empty if the variable is undefined. */
#define KEY_TEMPLATE_TOKEN "ingot.tokenizer.template."

/* Values of KEY_MODEL. */
#define MODEL_BYTE_LEVEL "gpt2"
#define MODEL_SENTENCEPIECE "llama"
#define MODEL_RANKED_PIECES "gemma4" /* SentencePiece-style, ordered by KEY_MERGES; only read */
#define MODEL_WORDPIECE "bert"
#define MODEL_UNIGRAM "t5"

/* U+2581, which stands for a space in stored SentencePiece and WordPiece tokens. */
#define SPACE_MARK "\xe2\x96\x81"

/* Bits of KEY_MATCHING: how an added token is found in a text. */
enum {
    MATCH_STRIP_LEFT = 1,  /* it swallows the white space before it */
    MATCH_STRIP_RIGHT = 2, /* and after it */
    MATCH_WHOLE_WORD = 4,  /* only where no word touches it */
    MATCH_NORMALIZED = 8,  /* in the normalized text instead of the raw one */
    MATCH_CONTROL = 16,    /* only as a control token is, although KEY_KINDS says user-defined */
};

enum {
    VOCABULARY_LIMIT = 1 << 22,
    TOKEN_SIZE_LIMIT = 4096,      /* bounds the work at each byte of a text */
    WORDPIECE_LONGEST_WORD = 100, /* in characters; a longer word is unknown */
    UNIGRAM_LONGEST_PIECE = 255,  /* in bytes; SentencePiece makes them of up to 16 characters by default */
};
