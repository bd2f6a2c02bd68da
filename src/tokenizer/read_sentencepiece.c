/* tokenizer.model, SentencePiece's protocol buffer. Its piece types are numbered as token kinds are. */
#include <string.h>

#include "base/file.h"
#include "base/half.h"
#include "tokenizer/draft.h"

enum {
    WIRE_VARINT = 0,
    WIRE_FIXED64 = 1,
    WIRE_BYTES = 2,
    WIRE_FIXED32 = 5,
};

/* Field numbers of sentencepiece_model.proto, and the values that matter. */
enum {
    FILE_PIECE = 1,
    FILE_TRAINER = 2,
    FILE_NORMALIZER = 3,
    PIECE_TEXT = 1,
    PIECE_SCORE = 2,
    PIECE_TYPE = 3,
    TRAINER_MODEL_TYPE = 3,
    TRAINER_SPACE_AS_SUFFIX = 24,
    TRAINER_BYTE_FALLBACK = 35,
    TRAINER_UNKNOWN_ID = 40,
    TRAINER_BOS_ID = 41,
    TRAINER_EOS_ID = 42,
    NORMALIZER_CHARACTER_MAP = 2,
    NORMALIZER_ADD_PREFIX = 3,
    NORMALIZER_SQUEEZE_SPACES = 4,
    NORMALIZER_MARK_SPACES = 5,
    MODEL_TYPE_BPE = 2,
};

typedef struct field {
    uint64_t number, value;
    meta_string bytes;
} field;

static bool take_varint(meta_string *rest, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && rest->size; shift += 7) {
        uint8_t byte = (uint8_t)*rest->data++;
        rest->size--;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* Consumes a message's next field. A damaged field is not consumed, so the caller sees bytes left over. */
static bool take_field(meta_string *message, field *out) {
    meta_string rest = *message;
    uint64_t tag, size = 0;
    if (!take_varint(&rest, &tag))
        return false;
    *out = (field){.number = tag >> 3};
    int wire = tag & 7;
    if (wire == WIRE_FIXED32 || wire == WIRE_FIXED64)
        size = wire == WIRE_FIXED32 ? 4 : 8;
    else if ((wire != WIRE_VARINT && wire != WIRE_BYTES) ||
             !take_varint(&rest, wire == WIRE_BYTES ? &size : &out->value))
        return false;
    if (size > rest.size)
        return false;
    for (size_t i = 0; wire == WIRE_FIXED32 && i < size; i++)
        out->value |= (uint64_t)(uint8_t)rest.data[i] << 8 * i;
    out->bytes = (meta_string){rest.data, size};
    *message = (meta_string){rest.data + size, rest.size - size};
    return true;
}

/* The last field of that number, or one that holds only the default value. */
static field find_field(meta_string message, uint64_t number, uint64_t fallback) {
    field found = {.value = fallback};
    for (field next; take_field(&message, &next);)
        if (next.number == number)
            found = next;
    return found;
}

static bool damaged(error *err) {
    return fail(err,
                "not a SentencePiece model, or cut short; download the file again, or use tokenizer.json");
}

static bool read_pieces(draft *d, meta_string file, error *err) {
    for (field piece; take_field(&file, &piece);) {
        if (piece.number != FILE_PIECE)
            continue;
        uint64_t kind = find_field(piece.bytes, PIECE_TYPE, TOKEN_NORMAL).value;
        meta_string text = find_field(piece.bytes, PIECE_TEXT, 0).bytes;
        if (kind < TOKEN_NORMAL || kind > TOKEN_BYTE || !text.size)
            return damaged(err);
        draft_token *token = draft_set(d, (int64_t)d->tokens.count, text, (token_kind)kind, err);
        if (!token)
            return false;
        token->score = float_from_bits((uint32_t)find_field(piece.bytes, PIECE_SCORE, 0).value);
    }
    return file.size || !d->tokens.count ? damaged(err) : draft_index(d, err);
}

/* Names the first of the model's settings that is not implemented, or returns NULL. */
static const char *unsupported_feature(meta_string trainer, meta_string normalizer) {
    if (find_field(trainer, TRAINER_MODEL_TYPE, 0).value != MODEL_TYPE_BPE)
        return "a model_type other than BPE";
    if (!find_field(trainer, TRAINER_BYTE_FALLBACK, false).value)
        return "no byte_fallback";
    if (find_field(trainer, TRAINER_SPACE_AS_SUFFIX, false).value)
        return "treat_whitespace_as_suffix";
    if (find_field(normalizer, NORMALIZER_CHARACTER_MAP, 0).bytes.size)
        return "a normalization rule other than identity";
    if (find_field(normalizer, NORMALIZER_SQUEEZE_SPACES, true).value)
        return "remove_extra_whitespaces";
    return find_field(normalizer, NORMALIZER_MARK_SPACES, true).value ? NULL : "no escape_whitespaces";
}

static int32_t read_id(const draft *d, meta_string trainer, uint64_t number, uint64_t fallback) {
    uint64_t id = find_field(trainer, number, fallback).value;
    return id < d->tokens.count ? (int32_t)id : TOKEN_NONE;
}

static bool read_options(draft *d, meta_string file, const json_t *config, error *err) {
    meta_string trainer = find_field(file, FILE_TRAINER, 0).bytes;
    meta_string normalizer = find_field(file, FILE_NORMALIZER, 0).bytes;
    if (!trainer.data || !normalizer.data)
        return damaged(err);
    const char *feature = unsupported_feature(trainer, normalizer);
    if (feature)
        return fail(err, "a SentencePiece model with %s is not supported; see docs/tokenizers.md", feature);
    d->model = MODEL_SENTENCEPIECE;
    d->unknown = read_id(d, trainer, TRAINER_UNKNOWN_ID, 0);
    d->bos = read_id(d, trainer, TRAINER_BOS_ID, 1);
    d->eos = read_id(d, trainer, TRAINER_EOS_ID, 2);
    d->add_bos = true;
    bool prepends = find_field(normalizer, NORMALIZER_ADD_PREFIX, true).value &&
                    !json_is_false(json_object_get(config, "add_prefix_space"));
    meta_set_bool(d->meta, KEY_ADD_SPACE, prepends);
    if (prepends && json_is_false(json_object_get(config, "legacy")))
        meta_set_string(d->meta, KEY_PREPEND_SCHEME, "first");
    return true;
}

bool read_sentencepiece_model(draft *d, const char *path, const folder_settings *settings, error *err) {
    buffer bytes = {0};
    bool ok = file_read(&bytes, path, JSON_FILE_LIMIT, err) &&
              file_reject_lfs_pointer(path, buffer_text(&bytes), bytes.size, err);
    meta_string file = {buffer_text(&bytes), bytes.size};
    if (ok && !(read_pieces(d, file, err) && read_options(d, file, settings->tokenizer_config, err)))
        ok = fail_in(err, "%s", path);
    buffer_free(&bytes);
    return ok;
}
