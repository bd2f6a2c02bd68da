/* A model as a flat list of coarse ops. Ops read and write slots: f32 matrices with one row a batch row.
 * A slot keeps its values until an op writes it, and several ops may read them. */
#pragma once

#include "backend/constants.h"
#include "base/sha256.h"
#include "format/tensor.h"

typedef enum slot {
    SLOT_RESIDUAL, /* the residual: all that passes from one layer to the next */
    SLOT_NORMED,
    SLOT_QKV,
    SLOT_MIXED,
    SLOT_BRANCH, /* a sublayer's result, on its way to a norm */
    SLOT_SIDE,   /* per-layer embeddings, which a program computes from the tokens before its first layer */
    SLOT_LOGITS,
    SLOT_GATES, /* what a sublayer reads and writes the residual streams by: see gate_form */
    SLOT_COUNT,
} slot;

enum {
    HADAMARD_MIN_BLOCK = 32,
    HADAMARD_MAX_BLOCK = 8192,
};

/* A matrix with a `hadamard` multiplies H (signs * x[order]) rather than x. H is the normalized
 * Walsh-Hadamard transform of each run of `block` values. A row z of a table with one stands for signs * H z.
 * An FFN's gate and up either both have one, or neither. */
typedef struct hadamard {
    int block;
    const float *signs;   /* NULL, or 1 or -1 for each column */
    const int32_t *order; /* NULL, or the input that each column takes */
} hadamard;

/* y = weight x + bias, with the product multiplied by the tensor's `scales` if it has any. weight->dims is
 * {inputs, outputs}. */
typedef struct linear {
    const tensor *weight;
    const float *bias; /* or NULL */
} linear;

/* y = (x - mean) / sqrt(variance + epsilon) * weight + bias. That is LayerNorm if `centered`, and otherwise
 * RMSNorm, where the mean counts as 0. */
typedef struct norm {
    const float *weight, *bias; /* bias may be NULL */
    float epsilon;
    bool centered;
    int group; /* OP_NORM only. If not 0, each run of this many values is normed alone, by the same weight. */
    bool weight_spans_groups; /* instead, each run has its own part of a weight as long as the row */
} norm;

/* RoPE rotates pair i of a head by the f32 angle position * frequencies[i], and scales it. Values from 2 *
 * pairs on stay as they are. */
typedef struct rope_spec {
    int pairs;
    bool halves; /* pair i is (i, i + pairs), as in NeoX, rather than (2i, 2i + 1) */
    const float *frequencies;
    float scale;
    /* M-RoPE: NULL, or an axis for each pair. If the batch has mrope_positions, pair i takes the row's
     * position on axes[i]. */
    const uint8_t *axes;
    /* LongRoPE: NULL, or the frequencies for every row of a sequence that is longer than short_context. */
    const float *long_frequencies;
    int short_context;
} rope_spec;

enum {
    NGRAM_MAX_SIZE = 8,
    NGRAM_MAX_HEADS = 64,
};

/* Hashed n-grams. Each n from 2 to `size` has `heads_each` heads, and each head picks one row of a table:
 *
 *   offsets[head] + (XOR over i < n of multipliers[i] * the token i places back) % sizes[head]
 *
 * An earlier `boundary` token hides those before it. They read as `boundary`, and so do the places before a
 * sequence's start. A sequence's state is its last size - 1 tokens. */
typedef struct ngram_hash {
    int size, heads_each, boundary;
    uint64_t multipliers[NGRAM_MAX_SIZE], offsets[NGRAM_MAX_HEADS], sizes[NGRAM_MAX_HEADS];
} ngram_hash;

static inline int ngram_heads(const ngram_hash *hash) {
    return (hash->size - 1) * hash->heads_each;
}

/* Stands in for a table that is not in a GGUF and too large to load. Any thread may call it. */
typedef struct row_reader {
    bool (*read)(const void *table, size_t row, float *out, error *err);
    const void *table;
} row_reader;

/* out = tokens[token] * scale + positions[position] + types[token type]. It may come anywhere before OP_PICK,
 * also in a program that starts from a residual. If `out` is SLOT_RESIDUAL, a row that has input embeddings
 * (from an image) takes the first of them instead, unscaled. An `out` that is wider than the table gets a
 * copy for each residual stream. */
typedef struct embed_op {
    const tensor *tokens;
    const tensor *positions, *types; /* or NULL */
    float scale;                     /* 0 stands for 1 */
    const ngram_hash *ngrams; /* if set, out = the heads' rows of `tokens` side by side, times the scale */
    row_reader reader;        /* for those rows; usually zeroed */
} embed_op;

/* out = the parts applied to `in`, side by side. Two of them may be the same tensor. */
typedef struct matmul_op {
    linear parts[MATMUL_MAX_PARTS];
    int part_count;
    int column; /* of `out` where the first part begins. Columns that no part reaches keep their values. */
    /* If not 0, the rows of `in` and of `out` are this many equal runs, and each run is a product of its own.
     * There is then one part, without a bias: {inputs, outputs, groups}, or one matrix for all the runs.
     * Only the second kind may add. */
    int groups;
} matmul_op;

/* DeepSeek Sparse Attention (DSA): a query sees only the `top_k` positions that an indexer scores highest,
 * the earlier first on a tie. The op's input has the indexer's queries after its own, and the indexer's key
 * and one weight a head after its own key. That key is normed, rotated and cached, and the queries are
 * rotated. A position's score is the sum over the heads of weight * relu(query . key).
 *
 * Qwen Sparse Attention (QSA) has a `pool`, and scores whole runs of that many positions. A query sees the
 * best top_k / pool complete runs, and the incomplete one that it is in. The op's input ends with the
 * indexer's queries and key, and every head's weight is 1. A run's key is the mean of its positions' keys,
 * normed, and rotated as its first position is. It is cached in the place of the last position's key.
 *
 * Compressed attention scores runs too, but as DSA does: see compressed_spec. */
typedef struct indexer_spec {
    int top_k; /* 0 if every position is seen */
    /* Without heads the op has no indexer, and takes the positions that the last one before it chose. */
    int heads, head_size;
    norm key_norm;
    bool rope_halves; /* as in rope_spec, whose frequencies it shares; its rotated values come first */
    int pool;         /* divides top_k and PAGE_TOKENS; 0 in DSA */
    norm query_norm;  /* with a pool: comes before the rotation */
} indexer_spec;

/* How many positions are selected together. */
static inline int indexer_run(const indexer_spec *spec) {
    return spec->pool ? spec->pool : 1;
}

/* Whether the query at this position has more before it than it may see. */
static inline bool indexer_selects(const indexer_spec *spec, int position) {
    return spec->top_k && position + 1 >= spec->top_k + indexer_run(spec);
}

/* Multi-head latent attention (MLA, from DeepSeek-V2), in its absorbed form. A position caches only one key,
 * for all heads: a latent of `rank` values, normed by key_norm, and then those that RoPE rotates. The latent
 * is also the value. So kv_heads is 1, and head_size is the length of that key.
 *
 * `in` is each head's query and then the key. A query is key_up->dims[0] values, which the head's matrix in
 * key_up takes into the latent's space, and then those that RoPE rotates. The head's result is its matrix in
 * value_up times the weighted mean of the latents. */
typedef struct latent_spec {
    int rank;                        /* a multiple of 32; 0 in other attention */
    const tensor *key_up, *value_up; /* {inputs, outputs, heads} */
} latent_spec;

enum {
    COMPRESSED_MAX_HEAD_SIZE = 512,
};

/* A compressor makes one entry of each complete run of `ratio` positions. It reads `size` values v and then
 * as many scores s from each position's row:
 *
 *   entry[i] = the sum over the run's positions p of softmax_p(s[p][i] + bias[p % ratio][i]) * v[p][i]
 *
 * If runs overlap, v, s and the rows of the bias are twice as long. The softmax and the sum then take their
 * second halves from the run's own positions, and their first halves from those of the run before, if there
 * is one. The entry is normed, rotated as the run's first position is, and cached. */
typedef struct compressor {
    const float *bias;
    norm entry_norm;
} compressor;

/* DeepSeek V4's attention. All heads share one key a position, which is also the value, so kv_heads is 1.
 * RoPE rotates the last values of each query and key, and of the indexer's, after their norms.
 *
 * One softmax takes the head's sink, the keys in the window, and the entries of the runs that are complete at
 * the query's position. That is all of them in Heavily Compressed Attention (HCA). Compressed Sparse
 * Attention (CSA) has an indexer, whose `pool` is the ratio, and sees only the best top_k / pool entries. It
 * scores them as DSA does, by keys from a compressor of its own.
 *
 * The end of each head's result is rotated back, by minus the query's position.
 *
 * `in` is the queries, the indexer's queries, the key, the input of `keys`, that of `indexer_keys`, and the
 * indexer's weights. */
typedef struct compressed_spec {
    bool enabled;
    int ratio; /* divides PAGE_TOKENS or is a multiple of it; 0 if there is only the window */
    bool overlaps;
    compressor keys, indexer_keys;
} compressed_spec;

/* How many columns a compressor reads to make entries of this size. */
static inline int compressor_width(const compressed_spec *spec, int size) {
    return spec->ratio ? (spec->overlaps ? 4 : 2) * size : 0;
}

/* The first position that the entry of this position's run is made from. */
static inline int compressor_start(const compressed_spec *spec, int position) {
    int run = position / spec->ratio;
    return (run - (spec->overlaps && run > 0)) * spec->ratio;
}

/* `in` is queries, keys and values side by side, and may be overwritten. Queries and keys are normed a head
 * at a time and rotated by RoPE; keys and values go to the KV cache; each query then attends to the cache,
 * causally unless the program is `bidirectional`. Sizes may differ from one op to the next. */
typedef struct attention_op {
    int heads, kv_heads, head_size; /* GQA: each run of heads / kv_heads query heads shares a KV head */
    float scale;
    int window;                /* positions that a query sees, its own included; 0 for all */
    norm query_norm, key_norm; /* absent if the weight is NULL */
    const rope_spec *rope;     /* or NULL; layers with equal settings share one */
    norm value_norm;           /* applied to each head before it is cached */
    /* Each query head in `in` is followed by head_size gates g, and its result is multiplied by sigmoid(g).
     */
    bool gated;
    /* If not 0, `in` is only queries, and the op has no KV cache: it reads that of the op this many places
     * before it, which has the same sizes and window. */
    int shared_kv;
    bool gates_last; /* as `gated`, but all the heads' gates follow the values in `in` */
    /* Temperature tuning, as in Llama 4. If `growth` is not 0, the query at a position is multiplied by
     * 1 + growth * log(1 + floor(position / growth_step)). */
    float growth;
    int growth_step;
    /* Attention sinks: NULL, or for each head one more score in the softmax, whose value is zero. */
    const float *sinks;
    bool norms_span_heads; /* query_norm and key_norm each take all of a row's heads as one vector */
    latent_spec latent;
    compressed_spec compressed;
    indexer_spec indexer; /* DSA in latent attention, CSA's in compressed attention, and otherwise QSA */
    /* NULL, or heads x (2 * bias_reach + 1) values. A scaled score gains its head's value at bias_reach + the
     * key's position - the query's, or at the nearer end. */
    const float *relative_bias;
    int bias_reach;
} attention_op;

enum {
    DELTA_MAX_HEAD_SIZE = 256,
    DELTA_MAX_TAPS = 8,
};

/* The gated delta rule. `in` is q, k (key_heads heads each), v, z (value_heads heads each), b and a (one
 * value a value head each) side by side, and may be overwritten. A sequence's state, zero at position 0, is
 * the last taps - 1 rows of q, k and v as they came in, and an f32 matrix S[head_size][head_size] a value
 * head. Row t, in order:
 *
 *   each channel c of q, k, v:  x[t] = silu(sum over j of filter[c * taps + j] * x[t - (taps - 1) + j])
 *   each head of q and k:       x = x / sqrt(sum of x^2 + 1e-6), and then q = q / sqrt(head_size)
 *   each value head h, with the q and k of head h % key_heads:
 *       S = S * exp(decay[h] * softplus(a[h] + decay_bias[h]))
 *       d[j] = (v[j] - sum over i of k[i] * S[i][j]) * sigmoid(b[h])
 *       S[i][j] = S[i][j] + k[i] * d[j]
 *       o[j] = sum over i of q[i] * S[i][j]
 *       out = out_norm(o) * silu(z)
 *
 * softplus(x) is log(1 + exp(x)), or x above 20. */
typedef struct delta_op {
    int key_heads, value_heads, head_size, taps;
    const float *filter, *decay, *decay_bias; /* decay is negative */
    norm out_norm;
    /* If set, each key head serves a run of neighbouring value heads, and b and a come a run at a time: its
     * b, and then its a. */
    bool grouped;
    bool sigmoid_gate; /* sigmoid(z) takes the place of silu(z) */
} delta_op;

/* out = down(activation(gate(in)) * up(in)), or without a gate down(activation(up(in))).
 * If gate and up are the same tensor, the first half of its outputs is the gate and the second half is up. */
typedef struct ffn_op {
    linear gate, up, down;
    activation function;
    const float *share; /* a shared expert's gate, or NULL: the result is multiplied by sigmoid(share . in) */
} ffn_op;

/* DeepSeek's additions to routing. */
typedef struct router_spec {
    /* An expert's routing weight is the sigmoid of its score, in place of a softmax; with `among_used`,
     * divided by the sum of the chosen ones. Experts are then ranked by that sigmoid plus selection_bias. */
    bool sigmoid;
    const float *selection_bias; /* or NULL */
    /* If `groups` is not 0, the experts form that many runs, and only the best `groups_used` runs are open. A
     * run counts as much as its best expert does in the ranking, or with `sigmoid` its best two together. */
    int groups, groups_used;
    bool sqrt_softplus; /* with `sigmoid`: sqrt(softplus(score)) takes the sigmoid's place. See delta_op. */
    /* Hash routing: NULL, or [token][used] experts, which a row goes to in that order whatever their scores.
     * A token may name an expert twice. Such an op comes before OP_PICK, in a program that reads_tokens. */
    const int32_t *token_experts;
} router_spec;

/* A row goes to the `used` experts with the largest router(in), the lower first on a tie. out = the sum, in
 * that order, of each one's gated FFN times its routing weight. That is a softmax over the chosen experts if
 * `among_used`, or else over all. Gate and up may be the same tensor, with each expert's matrix divided as in
 * ffn_op. */
typedef struct experts_op {
    const tensor *router;           /* {inputs, experts} */
    const tensor *gate, *up, *down; /* {inputs, outputs, experts} */
    int used;
    bool among_used;
    activation function;
    norm router_norm; /* if it has a weight, the router reads router_norm(SLOT_RESIDUAL) rather than `in` */
    const float *scales; /* NULL, or one an expert: it multiplies the routing weight, after the softmax */
    router_spec routing;
    const float *router_bias;                     /* or NULL */
    const float *gate_bias, *up_bias, *down_bias; /* each NULL, or {outputs, experts} */
} experts_op;

/* All but the first are for a residual of several streams side by side: gated hyper-connections (Zhu et al.,
 * "Hyper-Connections"). x[s] is stream s of a row as wide as the residual. */
typedef enum gate_form {
    /* In place: x[i] = activation(x[i]) * SLOT_SIDE[column + i]. That slot's rows are slot_widths[SLOT_SIDE]
     * long. */
    GATE_BY_SIDE,
    GATE_LOW_RANK, /* out = silu(the first out_width values of `in`) */
    GATE_READ,     /* out = the sum over s of in[s] * sigmoid(SLOT_MIXED[s]), which it overwrites */
    /* out[s] += in * 2 * sigmoid(SLOT_GATES[column + s]). That slot's rows are column + streams long. */
    GATE_WRITE,
    /* `in` is a key for each stream and then one value. SLOT_MIXED has the queries. Both are overwritten. A
     * sequence's state, zero at position 0, is the last (taps - 1) * dilation rows of y. Row t:
     *
     *   a = key_norm(key)[s] . query[s] / sqrt(the length of a stream)
     *   x[s] = value * sigmoid(sign(a) * sqrt(max(|a|, 1e-6)))
     *   y[t] = value_norm(x)
     *   out += x + silu(sum over j of filter[j] * y[t - (taps - 1 - j) * dilation]) */
    GATE_NGRAMS,
    /* Manifold-constrained hyper-connections (mHC, from DeepSeek). `in` is a residual of n streams.
     * SLOT_GATES = weight input_norm(in), which is n values `pre` and, unless that is all, n values `post`
     * and an n by n matrix `comb`. Each value is multiplied by its part's scale and gains its bias. Then, in
     * place:
     *
     *   pre = sigmoid(pre) + epsilon, and post = 2 * sigmoid(post)
     *   comb[s] = softmax(comb[s]) + epsilon, for each row s
     *   Sinkhorn: each column of comb is divided by its sum + epsilon. So is each row, and each column again,
     *             iterations - 1 times.
     *
     * out = the sum over s of pre[s] * in[s] */
    GATE_MIX_READ,
    /* With what that left in SLOT_GATES: out[t] = post[t] * in + the sum over s of comb[s][t] * out[s] */
    GATE_MIX_WRITE,
} gate_form;

enum {
    STREAMS_MAX = 16,
};

typedef struct stream_mix {
    norm input_norm;            /* of all the streams together; its weight is all ones */
    const tensor *weight;       /* always f32, in ordinary memory */
    const float *scales, *bias; /* one for each part of the gates, and one for each gate */
    int iterations;
    float epsilon;
} stream_mix;

typedef struct ngram_gate {
    norm key_norm, value_norm; /* each of one stream at a time, by a weight as long as the residual */
    const float *filter;       /* [tap][the residual's width] */
    int taps, dilation;
} ngram_gate;

typedef struct gate_op {
    activation function;
    int column;
    gate_form form;
    int streams;
    ngram_gate ngrams;
    stream_mix mix;
} gate_op;

/* In place: x = x * factor, and then, unless cap is 0, soft-capping: x = cap * tanh(x / cap). */
typedef struct scale_op {
    float factor, cap;
} scale_op;

/* DeepStack. In place, before OP_PICK: a row that has input embeddings adds the one with this index. */
typedef struct inject_op {
    int index; /* from 1, below the program's input_embed_count */
} inject_op;

typedef enum op_kind {
    OP_EMBED,
    OP_NORM,
    OP_MATMUL,
    OP_ATTENTION,
    OP_FFN,
    OP_EXPERTS,
    OP_DELTA,
    OP_GATE,
    OP_SCALE,
    OP_INJECT,
    /* Keeps only the batch's output rows of the residual and of SLOT_SIDE, in order; later ops run on those
     * alone. It comes as soon as rows have stopped affecting each other. */
    OP_PICK,
} op_kind;

typedef struct op {
    op_kind kind;
    slot in, out;
    int in_width, out_width; /* also the distance between rows in those slots */
    bool add; /* out += result; only for a norm, a matmul, an FFN, experts or a gate that says so */
    union {
        embed_op embed;
        norm norm;
        matmul_op matmul;
        attention_op attention;
        ffn_op ffn;
        experts_op experts;
        delta_op delta;
        gate_op gate;
        scale_op scale;
        inject_op inject;
    };
} op;

enum {
    LORA_MAX_RANK = 512,
};

/* What an adapter adds to the result of the matrix with this name: b (a x). */
typedef struct low_rank {
    const char *name;
    int rank;
    const float *a, *b; /* {inputs, rank} and {rank, outputs}; the adapter's scale is in the second */
} low_rank;

/* A LoRA (Hu et al., 2021) that a segment may run with. It changes matrices of matmuls and FFNs. */
typedef struct lora_adapter {
    const char *name;
    const low_rank *changes;
    size_t change_count;
    uint64_t bytes;  /* of all the factors */
    digest identity; /* of the changes */
} lora_adapter;

/* A range of layers. With the first layer it starts with OP_EMBED. With the last it has an OP_PICK and ends
 * with a norm or a GATE_READ into SLOT_NORMED and a matmul into SLOT_LOGITS, and perhaps an OP_SCALE of
 * those. Tensors belong to the model's file. */
typedef struct program {
    op *ops;
    int op_count;
    int width; /* of the residual, with all its streams */
    int vocabulary;
    int slot_widths[SLOT_COUNT]; /* the widest use of each */
    bool has_embedding, has_head;
    bool
        reads_tokens; /* has an OP_EMBED or hash routing, so a batch that starts from a residual needs them */
    /* Leaves what an MTP layer reads in SLOT_BRANCH, `width` values a row: the final norm's output, or each
     * residual stream normed alone. It has every row, but only the picked ones in an MTP layer's own program.
     */
    bool keeps_hidden;
    int input_embed_count; /* how many embeddings a batch may give for a row in place of its token */
    /* An encoder: a query sees its whole segment, which must be a whole sequence, and a window reaches
     * as far ahead as back. Pages are only scratch space. */
    bool bidirectional;
    const lora_adapter *adapters;
    int adapter_count;
} program;
