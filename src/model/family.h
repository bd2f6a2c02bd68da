/* A family is described once, and the converter and model_open() both read the description. */
#pragma once

#include "base/arena.h"
#include "base/json.h"
#include "format/metadata.h"
#include "model/extent.h"
#include "model/mixer.h"

/* One config.json key: its spellings, the field that it fills and transformers' default. */
typedef struct config_key {
    const char *names; /* separated by spaces; with none, the fallback always holds */
    size_t offset;     /* in model_shape */
    enum {
        KEY_INT,
        KEY_INT_OR_NULL, /* null is 0, rather than the fallback */
        KEY_REAL,
        KEY_BOOL
    } kind;
    double fallback; /* KEY_REQUIRED if there is none; 0 for a size that follows from the others */
} config_key;

#define KEY_REQUIRED (-1)
#define SHAPE_FIELD(field) offsetof(model_shape, field)

enum {
    RULE_BIAS = 1,          /* has a .bias beside its .weight */
    RULE_OPTIONAL_BIAS = 2, /* may have one */
    RULE_UNLESS_TIED = 4,
    RULE_TRANSPOSED = 8, /* the source stores {outputs, inputs} the other way round */
    /* GGUF orders each head's rows as RoPE pairs (2i, 2i + 1), and the source as two halves. */
    RULE_INTERLEAVED = 16,
    /* GGUF stacks one matrix an expert. The source has one tensor each, numbered at '#', or one for all. A
     * name without '#' is always one for all. */
    RULE_EXPERTS = 1 << 5,
    RULE_FIRST_HALF = 1 << 6, /* which half of the source's fused gate and up matrix this is */
    RULE_SECOND_HALF = 1 << 7,
    RULE_WHOLE_NAMES = 1 << 8, /* neither name gets ".weight" */
    RULE_PLUS_ONE = 1 << 9,    /* GGUF holds 1 + x */
    RULE_MINUS_EXP = 1 << 10,  /* GGUF holds -exp(x) */
    RULE_IF_CACHES = 1 << 11, /* unused in a layer that reads another's KV cache, though a file may hold it */
    RULE_UNLESS_KEYS_ARE_VALUES = 1 << 12, /* optional in such a layer */
    RULE_OPTIONAL = 1 << 13,
    RULE_IDLE = 1 << 14,        /* optional, and never read */
    RULE_ALTERNATING = 1 << 15, /* the two halves take the outputs in turn; in a bias, the columns */
    /* GGUF stacks one matrix a head. The source has each head's rows for keys, which RULE_TRANSPOSED takes,
     * and then those for values. */
    RULE_HEADS = 1 << 16,
    RULE_IF_SELECTS = 1 << 17,  /* unused in a layer that shares_selection, though a file may hold it */
    RULE_QUERY_SCALE = 1 << 20, /* a vector without a source holds model_shape.query_scale, not 1 */
    RULE_UNNUMBERED = 1 << 21,  /* in a layer's table, but GGUF's name has no "blk.N." */
    RULE_SHARDED = 1 << 22,     /* the n-gram table, whose rows the source may hold in many tensors */
    RULE_GROUPS =
        1 << 23, /* GGUF stacks one matrix a group of heads, and the source has their rows in turn */
    RULE_EXPERT_IDS = 1 << 24,   /* whole numbers, which GGUF holds as i32 */
    RULE_SIDE_BY_SIDE = 1 << 25, /* the source's two names hold the left and the right half */
    /* llama.cpp has no name for it, and refuses a file with an unknown tensor. So its values are an f32 array
     * in the metadata, under TENSOR_KEY_PREFIX and its name. */
    RULE_IN_METADATA = 1 << 26,
};

#define TENSOR_KEY_PREFIX "ingot.tensor."

/* One module. Names leave out ".weight"; in a layer's table, also "blk.N." and the source's layer prefix. */
typedef struct tensor_rule {
    /* Without a source, a vector of ones. For MTP, or in a family without source_towers, it may list two
     * names. */
    const char *name, *source;
    extent *columns, *rows; /* `rows` is NULL for a vector */
    unsigned flags;
} tensor_rule;

/* How a config says which layers have a sliding window, unless it lists `layer_types`. */
typedef enum window_style {
    WINDOWS_NEVER,
    WINDOWS_EVERYWHERE,  /* if sliding_window is set */
    WINDOWS_SWITCHED,    /* if use_sliding_window is set too, from layer max_window_layers on */
    WINDOWS_PERIODIC,    /* all but every sixth layer; these have their own head size and RoPE */
    WINDOWS_WITH_ROPE,   /* all but every fourth layer; only these have RoPE */
    WINDOWS_ALTERNATING, /* every other layer, from the first */
} window_style;

typedef struct builder builder;

/* Lists are separated by spaces, and tables end with a zeroed row. */
struct family {
    const char *architecture; /* GGUF's general.architecture */
    const char *model_types;  /* config.json's */
    const char *model_switch; /* NULL, or a config key that must be true or above 0 as well */
    const char *text_type;    /* NULL, or the model_type that the text model's config must have */
    const config_key *config, *expert_config; /* the second is NULL in a dense family */
    const config_key *own_config; /* NULL, or more keys, which replace those for the same fields */
    const char *activations;      /* the config values that name the activation which `emit_layer` uses */
    const char *activation_keys;  /* where a config names it; NULL for "hidden_act" */
    /* Config keys, as "key=value", with the one value that we implement. "none" is null or an empty list. */
    const char *assumed;
    bool reads_layer_configs; /* finish_config() reads per_layer_config, which is otherwise refused */
    /* Each may be NULL. They fill in what the tables cannot, from the text model's config or for a GGUF,
     * before shape_complete() checks it. */
    bool (*finish_config)(model_shape *shape, const json_t *config, error *err);
    void (*finish_metadata)(model_shape *shape);
    void (*start_metadata)(
        model_shape *shape);      /* NULL, or sets what holds unless a GGUF's keys say otherwise */
    bool centered_norms;          /* LayerNorm rather than RMSNorm */
    bool uses_rope, rope_halves;  /* see rope_spec */
    int rope_sections[ROPE_AXES]; /* M-RoPE's default; only a family that has them sees images */
    int nope_period;              /* if not 0, the last layer of each run of this many has no RoPE (NoPE) */
    bool has_multipliers;         /* see model_shape.embedding_scale */
    bool has_logit_multiplier, has_query_growth; /* see model_shape */
    bool has_deepstack;
    bool has_routing_shape;
    bool has_streams;   /* see streams_shape; such a model takes no images */
    bool mixes_streams; /* by mHC; otherwise they are gated, and the model may have n-gram embeddings */
    bool has_indexer, indexer_rope_halves;      /* see indexer_spec */
    bool norms_span_heads, grouped_value_heads; /* see attention_op and delta_op */
    const mixer *mixer;                         /* NULL for plain attention */
    const mixer *recurrent_mixer; /* NULL, or what a hybrid model has in place of attention in most layers */
    bool gated_attention, normed_values; /* see attention_op */
    bool scaled_embedding;               /* by the root of the width */
    bool normed_embedding;               /* by an RMSNorm without a weight */
    float added_norm_epsilon;            /* if not 0, add_norm() has this epsilon of its own */
    bool bidirectional; /* attends in both directions, so it gives embeddings or scores and never text */
    bool encoder;       /* is so too, and as BERT norms after each sublayer and has token types */
    bool needs_bos;     /* before any text, even if its tokenizer leaves that to the chat template */
    bool gguf_only;     /* cannot be written as MLX */
    window_style windows;
    const char *source_root;   /* "model.": checkpoints may leave it out */
    const char *source_layers; /* "layers." */
    const char *source_unused; /* endings of source tensors that are not weights */
    /* NULL, or the modules beside the text model in a checkpoint whose config has a `text_config`. */
    const char *source_towers;
    const char
        *source_mtp; /* the root of the MTP layer's tensors; NULL if it is numbered as one more layer */
    const char *source_mtp_layer; /* NULL, or what follows that root in place of source_layers and "0." */
    const char *chat_template;    /* NULL, or one for the checkpoints that are published without */
    const tensor_rule *tensors, *layer_tensors;
    /* Each may be NULL. What only the layers with that mixer have; it comes before layer_tensors. */
    const tensor_rule *attention_tensors, *recurrent_tensors;
    const tensor_rule *dense_tensors, *expert_tensors; /* likewise for the layers without and with experts */
    const tensor_rule *classifier_tensors; /* what POOLING_RANK adds; NULL if it is not supported */
    const tensor_rule *mtp_tensors;        /* what the MTP layer has beyond other layers */
    void (*emit_layer)(builder *b);
};

/* NULL, with a message that lists what is supported, for a name that no family has. */
const family *family_for_model_type(const char *name, const json_t *config, error *err);
const family *family_for_architecture(const char *name, bool has_experts, error *err);
/* The next family whose GGUFs look the same, though its checkpoints may have other names. NULL after the
 * last. */
const family *family_next_alike(const family *fam);

/* `path` names config.json in messages. */
bool shape_from_config(model_shape *shape, const json_t *config, const char *path, error *err);
/* Adds what sentence-transformers' files in the folder say, if there are any. */
bool shape_read_modules(model_shape *shape, const char *folder, error *err);
/* Sets general.architecture and the keys under it. */
void shape_to_metadata(const model_shape *shape, metadata *meta);
/* `vocabulary` and `tied` follow from the tensors, so model_open() is the one to fill them. */
bool shape_from_metadata(model_shape *shape, const metadata *meta, const char *path, error *err);

/* One tensor of a model's GGUF. */
typedef struct tensor_spec {
    const char *name;
    /* A checkpoint's possible names for it, with '#' for an expert's number. NULL if it is generated. */
    const char *sources[4];
    int dim_count;
    uint64_t dims[TENSOR_MAX_DIMS]; /* GGUF's: dims[0] is the row length; unused ones are 1 */
    bool optional;
    bool idle; /* optional, and never read */
    bool transposed;
    size_t skipped_rows; /* the source has this many more, before these */
    unsigned flags;      /* its rule's */
    reordering row_order, column_order;
    size_t head_rows;       /* with RULE_HEADS or RULE_GROUPS: how many rows each head has in the source */
    const float *generated; /* the values of a tensor that has no source */
} tensor_spec;

typedef ARRAY(tensor_spec) tensor_specs;

/* Appends every tensor that the model can have, in file order. Strings and values go in `mem`. */
bool shape_list_tensors(const model_shape *shape, arena *mem, tensor_specs *out, error *err);
/* Whether a checkpoint's tensor may be left out. Any other that no spec names is an unsupported feature. */
bool family_ignores_source(const family *fam, const char *source_name);
bool shape_source_is_mtp(const model_shape *shape, const char *source_name);

/* Puts each row's values in GGUF's order. `spare` has room for one row. */
void spec_order_columns(const tensor_spec *spec, float *rows, size_t count, float *spare);
