/* Reranking: each document makes one input together with the query. */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "chat/pair_template.h"
#include "server/fields.h"
#include "server/pooled_inputs.h"

typedef struct rank_request {
    input_set set;
    const json_t *documents;
    int top_n, query_limit, document_limit; /* a limit of 0 is none */
    bool raw_scores, return_documents;
    bool is_tei; /* Text Embeddings Inference calls the documents `texts`, and answers with a bare list */
    const char *slotted; /* the model's pair template, or NULL if its tokenizer frames a pair */
    meta_string instruction;
} rank_request;

/* One text of a pair, and those of its tokens that are not cut off. */
typedef struct pair_side {
    meta_string whole;
    token_list tokens;
    bool is_cut;
} pair_side;

static void cut_side(const input_set *set, pair_side *side, size_t keep) {
    side->is_cut = side->is_cut || side->tokens.count > keep;
    inputs_cut(set, &side->tokens, 0, 0, keep);
}

/* transformers' longest_first: the shorter text stays whole if it needs no more than half of the room. */
static void cut_pair(const input_set *set, pair_side *query, pair_side *document, size_t room) {
    bool query_is_longer = query->tokens.count > document->tokens.count;
    pair_side *longer = query_is_longer ? query : document, *shorter = query_is_longer ? document : query;
    cut_side(set, shorter, room / 2);
    cut_side(set, longer, room - shorter->tokens.count);
}

static bool read_side(const rank_request *r, const json_t *text, int limit, pair_side *out) {
    *out = (pair_side){.whole = {json_string_value(text), json_string_length(text)}};
    if (!inputs_encode(&r->set, out->whole, (encode_options){.parse_special = !r->slotted}, &out->tokens))
        return false;
    cut_side(&r->set, out, limit ? (size_t)limit : SIZE_MAX);
    return true;
}

static bool append_tokens(token_list *out, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!array_push(out, tokens[i]))
            return false;
    return true;
}

/* BERT's pair is [CLS] query [SEP] document [SEP]. RoBERTa's has two separators, and only one token type. */
static bool add_framed_pair(input_set *set, pair_side *query, pair_side *document) {
    const tokenizer *tok = set->call->run->tok;
    int32_t bos = tokenizer_bos(tok), eos[] = {tokenizer_eos(tok), tokenizer_eos(tok)};
    size_t starts = tokenizer_adds_bos(tok), ends = tokenizer_adds_eos(tok);
    size_t between = ends + tokenizer_adds_separator(tok), fixed = starts + between + ends;
    if (!inputs_check_room(set, fixed))
        return false;
    cut_pair(set, query, document, set->limit - fixed);
    token_list *out = &set->tokens;
    bool ok =
        append_tokens(out, &bos, starts) && append_tokens(out, query->tokens.items, query->tokens.count) &&
        append_tokens(out, eos, between) &&
        append_tokens(out, document->tokens.items, document->tokens.count) && append_tokens(out, eos, ends);
    return (ok || refuse_memory(set->call->why)) &&
           inputs_end(set, between > 1 ? 0 : starts + query->tokens.count + between);
}

/* The text of the tokens that are left, in whole characters. */
static meta_string kept_text(const input_set *set, const pair_side *side, buffer *space) {
    if (!side->is_cut)
        return side->whole;
    for (size_t i = 0; i < side->tokens.count; i++) {
        meta_string bytes = tokenizer_bytes(set->call->run->tok, side->tokens.items[i]);
        buffer_append(space, bytes.data, bytes.size);
    }
    const char *text = buffer_text(space);
    size_t start = 0;
    while ((text[start] & 0xc0) == 0x80)
        start++;
    return (meta_string){text + start, utf8_valid_prefix(text + start, space->size - start)};
}

/* A control token that is spelled in the texts stays text, so that no document can answer for the model. */
static bool encode_prompt(rank_request *r, const pair_side *query, const pair_side *document) {
    input_set *set = &r->set;
    buffer spaces[2] = {{0}};
    chat_prompt prompt = {0};
    pair_texts texts = {kept_text(set, query, &spaces[0]), kept_text(set, document, &spaces[1]),
                        r->instruction};
    pair_template_fill(r->slotted, &texts, &prompt);
    encode_options how = {.parse_special = true, .literal = (const uint8_t *)prompt.mask.data};
    set->tokens.count = set->start;
    bool ok = spaces[0].failed || spaces[1].failed || prompt.text.failed || prompt.mask.failed
                  ? refuse_memory(set->call->why)
                  : inputs_encode(set, (meta_string){buffer_text(&prompt.text), prompt.text.size}, how,
                                  &set->tokens);
    buffer_free(&spaces[0]);
    buffer_free(&spaces[1]);
    chat_prompt_free(&prompt);
    return ok;
}

/* The model answers after the prompt's end, so only the texts are cut. They merge with the prompt around
 * them, and so its size is measured again after each cut. */
static bool add_prompted_pair(rank_request *r, pair_side *query, pair_side *document) {
    input_set *set = &r->set;
    while (encode_prompt(r, query, document)) {
        size_t size = set->tokens.count - set->start, own = query->tokens.count + document->tokens.count;
        if (size <= set->limit)
            return inputs_end(set, 0);
        size_t fixed = size - MIN(size, own);
        if (!inputs_check_room(set, fixed))
            return false;
        cut_pair(set, query, document, set->limit - fixed);
    }
    return false;
}

static const json_t *document_text(const json_t *documents, size_t index) {
    const json_t *document = json_array_get(documents, index);
    return json_is_object(document) ? json_member(document, "text") : document;
}

/* Copies no more of a huge query than a pair could keep, but enough that it stays the longer text. */
static bool copy_query(const input_set *set, const pair_side *query, const pair_side *document,
                       pair_side *out) {
    size_t all = query->tokens.count, count = MIN(all, MAX(set->limit, document->tokens.count + 1));
    *out = (pair_side){.whole = query->whole, .is_cut = query->is_cut || count < all};
    return !count ||
           append_tokens(&out->tokens, query->tokens.items + (set->cuts_start ? all - count : 0), count) ||
           refuse_memory(set->call->why);
}

static bool add_pair(rank_request *r, const pair_side *query, const json_t *text) {
    if (!json_is_string(text))
        return refuse_field(r->set.call->why, r->set.field, "must hold strings, or objects with a text");
    pair_side own_query = {0}, document;
    bool ok = read_side(r, text, r->document_limit, &document) &&
              copy_query(&r->set, query, &document, &own_query) &&
              (r->slotted ? add_prompted_pair(r, &own_query, &document)
                          : add_framed_pair(&r->set, &own_query, &document));
    free(own_query.tokens.items);
    free(document.tokens.items);
    return ok;
}

static bool read_pairs(rank_request *r) {
    problem *why = r->set.call->why;
    const json_t *text = json_member(r->set.call->body, "query");
    size_t count = json_array_size(r->documents);
    if (!json_is_string(text))
        return refuse_field(why, "query", "must be a string");
    if (count < 1 || count > MAX_INPUTS)
        return refuse_field(why, r->set.field, "must be an array of 1 to %d texts", MAX_INPUTS);
    pair_side query;
    bool ok = read_side(r, text, r->query_limit, &query);
    for (size_t i = 0; ok && i < count; i++)
        ok = add_pair(r, &query, document_text(r->documents, i));
    free(query.tokens.items);
    return ok;
}

typedef struct ranked {
    float score;
    size_t index;
} ranked;

static int best_first(const void *a, const void *b) {
    const ranked *x = a, *y = b;
    if (x->score != y->score)
        return x->score > y->score ? -1 : 1;
    return x->index < y->index ? -1 : x->index > y->index;
}

static bool write_ranking(const rank_request *r) {
    const input_set *set = &r->set;
    ranked order[MAX_INPUTS];
    for (size_t i = 0; i < set->inputs.count; i++)
        order[i] = (ranked){set->results[i], i};
    qsort(order, set->inputs.count, sizeof *order, best_first);
    buffer *out = set->call->reply;
    if (r->is_tei)
        buffer_putc(out, '[');
    else
        inputs_begin_reply(set, "results");
    for (size_t i = 0; i < MIN(set->inputs.count, (size_t)r->top_n); i++) {
        double score = order[i].score;
        buffer_printf(out, "%s{\"index\":%zu,\"%s\":", i ? "," : "", order[i].index,
                      r->is_tei ? "score" : "relevance_score");
        json_write_real(out, r->raw_scores ? score : 1 / (1 + exp(-score)));
        if (r->return_documents) {
            buffer_puts(out, r->is_tei ? ",\"text\":" : ",\"document\":{\"text\":");
            json_write(out, document_text(r->documents, order[i].index), 0);
            buffer_puts(out, r->is_tei ? "" : "}");
        }
        buffer_putc(out, '}');
    }
    return inputs_end_reply(set, r->is_tei ? "]" : "]}");
}

static bool choose_template(rank_request *r, const pooled_call *call) {
    const char *instruction = NULL;
    if (!field_string(call->body, "instruction", &instruction, call->why))
        return false;
    if (instruction && *instruction)
        r->instruction = (meta_string){instruction, strlen(instruction)};
    const model *m = call->run->model;
    r->slotted = meta_get_string(&m->file->meta,
                                 r->instruction.data ? INSTRUCTED_PAIR_TEMPLATE_KEY : PAIR_TEMPLATE_KEY);
    return r->slotted || !r->instruction.data ||
           refuse_field(call->why, "instruction",
                        "is not supported by this model, whose prompt has no place for one");
}

bool rerank_answer(const pooled_call *call) {
    if (call->run->model->shape.pooling != POOLING_RANK)
        return refuse_model(call->why, "this model cannot rank documents; serve a cross-encoder, such as "
                                       "cross-encoder/ms-marco-MiniLM-L6-v2");
    const json_t *body = call->body;
    rank_request r = {.top_n = INT_MAX,
                      .is_tei = json_member(body, "texts") && !json_member(body, "documents")};
    const char *field = r.is_tei ? "texts" : "documents";
    r.documents = json_member(body, field);
    bool ok =
        inputs_open(&r.set, call, field) && field_int(body, "top_n", 1, INT_MAX, &r.top_n, call->why) &&
        field_int(body, "max_tokens_per_query", 0, INT_MAX, &r.query_limit, call->why) &&
        field_int(body, "max_tokens_per_doc", 0, INT_MAX, &r.document_limit, call->why) &&
        field_bool(body, "raw_scores", &r.raw_scores, call->why) &&
        field_bool(body, r.is_tei ? "return_text" : "return_documents", &r.return_documents, call->why) &&
        choose_template(&r, call) && read_pairs(&r) && (r.return_documents || inputs_drop_body(&r.set)) &&
        inputs_run(&r.set) && write_ranking(&r);
    inputs_free(&r.set);
    return ok;
}
