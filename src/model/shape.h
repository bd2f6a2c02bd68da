/* A model's hyperparameters, whether they came from a config.json or from a GGUF. */
#pragma once

#include "backend/program.h"

enum {
    MODEL_MAX_LAYERS = 512,
    MODEL_MAX_WIDTH = 1 << 18,
    MODEL_MAX_HEAD_SIZE = 512,
    MODEL_MAX_PAIRS = MODEL_MAX_HEAD_SIZE / 2,
    MODEL_MAX_VOCABULARY = 1 << 22,
    MODEL_MAX_CONTEXT = 1 << 24,
    MODEL_MAX_DENSE = 2,
};

typedef enum rope_scaling {
    ROPE_PLAIN,
    ROPE_LINEAR,
    ROPE_YARN,
    ROPE_LONG, /* a GGUF holds it as the tensors rope_factors_short and rope_factors_long */
    /* Only while converting: a GGUF holds these as the tensor rope_freqs. */
    ROPE_LLAMA3,
    ROPE_PROPORTIONAL,
} rope_scaling;

typedef struct rope_settings {
    int dims; /* how many values of a head are rotated */
    /* The same as a config's partial_rotary_factor. ROPE_PROPORTIONAL keeps `dims` at the head size, and
     * gives the pairs past this fraction a frequency of zero. */
    float fraction;
    float base;
    rope_scaling scaling;
    float factor;
    int original_context;
    /* If not 0, dynamic NTK scaling starts past this length, so no context may be longer. */
    int dynamic_after;
    float beta_fast, beta_slow;    /* YaRN */
    float attention_factor;        /* multiplies the cosines and sines */
    bool exact_ramp;               /* YaRN: the ramp's ends are not rounded to whole pairs */
    float low_factor, high_factor; /* Llama 3 */
    int sections[ROPE_AXES + 1];   /* M-RoPE: how many pairs follow each axis of an image */
} rope_settings;

/* How an embedding model reduces an input's rows to one. Numbered as GGUF numbers them. */
typedef enum pooling {
    POOLING_NONE, /* the model generates text */
    POOLING_MEAN,
    POOLING_FIRST,
    POOLING_LAST,
    POOLING_RANK, /* a cross-encoder: a classifier turns the first row, or a decoder's last, into a score */
} pooling;

/* A Dense module of sentence-transformers, which follows the pooling. */
typedef struct dense_shape {
    int outputs; /* 0 if there is none */
    bool has_tanh;
} dense_shape;

/* The sizes of a recurrent layer, which a GGUF keeps under `ssm.`. See delta_op. */
typedef struct recurrent_shape {
    int key_heads, value_heads, head_size, taps;
    bool sigmoid_gate;
} recurrent_shape;

/* How a router's scores become routing weights. Numbered as GGUF numbers them. */
enum {
    GATING_UNSTATED, /* sigmoid in a layer that has a selection bias, and otherwise softmax */
    GATING_SOFTMAX,
    GATING_SIGMOID,
    GATING_SQRT_SOFTPLUS = 4,
};

/* What DeepSeek's mixtures add. See router_spec. */
typedef struct routing_shape {
    int gating;
    int groups, groups_used;
    float scale;        /* multiplies the routing weights; 0 stands for 1 */
    int dense_layers;   /* this many first layers have no experts */
    int hashed_layers;  /* this many first layers take each token's experts from a table */
    int shared_experts; /* they form one FFN, this many times as wide as an expert */
} routing_shape;

/* The sizes of multi-head latent attention. See latent_spec. */
typedef struct latent_shape {
    int query_rank; /* 0 if one matrix gives the queries */
    int rank, value_size;
    float log_multiplier;                   /* a tenth of YaRN's mscale_all_dim */
    int indexer_heads, indexer_size, top_k; /* see indexer_spec; 0 unless the family has_indexer */
    int pool;                               /* likewise, and only for an indexer of plain attention */
} latent_shape;

/* What compressed attention has beside a latent_shape's query_rank and indexer. See compressed_spec. */
typedef struct compressed_shape {
    int groups, output_rank; /* each of so many groups of heads is reduced to this many values */
    float rope_base;         /* of the layers that compress, which alone have the RoPE's scaling */
} compressed_shape;

/* Hyper-connections. See gate_form. */
typedef struct streams_shape {
    int count;      /* 0 unless the family has_streams */
    int rank;       /* of gated ones */
    int iterations; /* these two if the family mixes_streams */
    float epsilon;
} streams_shape;

/* The n-gram embeddings that one layer adds to the residual streams. */
typedef struct ngram_shape {
    ngram_hash hash; /* its size is 0 in a model without them */
    int layer, taps;
    int head_size, rows; /* of the table. A config gives neither the rows nor the hash's lists */
} ngram_shape;

typedef struct family family;
typedef struct mixer mixer;

typedef enum layer_rope {
    LAYER_ROPE_NONE,
    LAYER_ROPE_MAIN,  /* model_shape.rope */
    LAYER_ROPE_LOCAL, /* model_shape.local_rope, or that of compressed attention's plain layers */
    LAYER_ROPE_COUNT,
} layer_rope;

/* All that may differ from one layer to the next. A reader of a config or a GGUF sets what it finds for the
 * layer, and shape_complete() fills what is still zero from the model's own sizes. */
typedef struct layer_spec {
    const mixer *mixer; /* attention, or a recurrence */
    int heads, kv_heads, head_size;
    int window; /* of sliding-window attention; 0 for full attention */
    layer_rope rope;
    int kv_source_layer;  /* the layer whose KV cache it reads: usually itself */
    bool keys_are_values; /* the K projection may serve as the V projection too */
    int ffn_width;        /* of the dense FFN, or of the shared expert */
    bool has_experts;
    bool shares_selection; /* it has no indexer, and sees the positions that the layer before it does */
    bool has_ngrams;
    int compress_ratio; /* see compressed_spec */
} layer_spec;

typedef struct model_shape {
    const family *family;
    int layers, width, vocabulary, context;
    int heads, kv_heads, head_size, ffn_width; /* for the layers that don't have their own */
    int experts, experts_used, expert_width;   /* 0 in a dense model */
    bool shares_among_used;                    /* norm_topk_prob: see experts_op */
    float epsilon;
    bool tied;       /* the embedding also serves as the output matrix */
    int token_types; /* an encoder's: they tell the two texts of a pair apart */
    pooling pooling;
    bool normalizes; /* embeddings are scaled to length 1 */
    dense_shape dense[MODEL_MAX_DENSE];
    int score_rows; /* of a decoder's classifier: 2 in a GGUF, and in a checkpoint 1, or 0 if the LM head
                       scores */
    int skipped_positions; /* the first rows of a checkpoint's position table, which no position uses */
    rope_settings rope;
    float long_rope[2][MODEL_MAX_PAIRS]; /* a config's short_factor and long_factor */
    bool sees_images;                    /* a batch may give input embeddings in place of tokens */
    int deepstack;         /* after each of this many first layers, an image adds more embeddings */
    float attention_scale; /* 0: one over the root of the head size */
    float logit_cap;       /* soft-capping: see scale_op */
    int window;            /* of the layers that have one */
    /* Multipliers of the embedding and of each sublayer's result, and the logits' divisor. In a family
     * without them they are 1. */
    float embedding_scale, residual_scale, logit_divisor;
    float logit_multiplier;  /* comes before the cap; likewise 1 in other families */
    float query_growth;      /* see attention_op.growth; its step is rope.original_context */
    float query_scale;       /* a config's multiplier of normed queries, which a GGUF holds in attn_q_norm */
    int shared_expert_width; /* if it is apart from ffn_width; otherwise, or without a shared expert, 0 */
    /* In a family with WINDOWS_PERIODIC, the layers with a window have these instead. */
    int local_head_size;
    rope_settings local_rope;
    recurrent_shape recurrent;
    routing_shape routing;
    latent_shape latent;
    compressed_shape compressed;
    streams_shape streams;
    ngram_shape ngrams;
    /* This many last layers have no KV cache. Each reads that of the last earlier layer of its kind. */
    int shared_kv_layer_count;
    int side_width; /* of the per-layer embedding: an input that each layer gets from the token itself */
    int mtp_layers; /* 0 or 1: a layer for multi-token prediction (MTP) after the last one */
    bool skips_mtp; /* the checkpoint drafts in a way that we lack, so those tensors are left out */
    /* The one at index `layers` describes the MTP layer, whether or not the model has it. */
    layer_spec layer_specs[MODEL_MAX_LAYERS + 1];
} model_shape;

/* The length of a row that passes from one layer to the next. */
static inline int shape_residual_width(const model_shape *shape) {
    return shape->width * (shape->streams.count ? shape->streams.count : 1);
}

/* Fills the sizes that follow from others, and fails on any that is out of range or inconsistent. */
bool shape_complete(model_shape *shape, error *err);
/* Fails unless the value is from 1 to `most`. */
bool shape_check_size(const char *what, int64_t value, int most, error *err);
