/* A family is described once, and the converter and the runtime both read the description. */
#pragma once

#include "backend/program.h"
#include "base/arena.h"
#include "base/json.h"
#include "format/metadata.h"

enum {
    MODEL_MAX_LAYERS = 512,
    MODEL_MAX_WIDTH = 1 << 18,
    MODEL_MAX_HEAD_SIZE = 512,
    MODEL_MAX_PAIRS = MODEL_MAX_HEAD_SIZE / 2,
    MODEL_MAX_VOCABULARY = 1 << 22,
    MODEL_MAX_CONTEXT = 1 << 24,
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
    int dims; /* of a head that are turned */
    float
        fraction; /* a config's way to say that; if ROPE_PROPORTIONAL, the slower pairs stand still instead */
    float base;
    rope_scaling scaling;
    float factor;
    int original_context;
    /* If not 0, dynamic NTK scaling starts past this length, so no context may be longer. */
    int dynamic_after;
    float beta_fast, beta_slow, attention_factor; /* YaRN */
    bool exact_ramp;                              /* YaRN: the ramp's ends are not rounded */
    float low_factor, high_factor;                /* Llama 3 */
    int sections[ROPE_AXES + 1];                  /* how many pairs follow each axis of an image, if any do */
} rope_settings;

/* How a model that gives embeddings makes one of an input's rows. Numbered as GGUF numbers them. */
typedef enum pooling {
    POOLING_NONE, /* the model generates text */
    POOLING_MEAN,
    POOLING_FIRST,
    POOLING_LAST,
    POOLING_RANK, /* a cross-encoder: a classifier turns the first row into a score */
} pooling;

typedef struct attention_shape {
    int kv_heads, head_size;
    rope_settings rope;
} attention_shape;

/* See delta_op. */
typedef struct delta_shape {
    int key_heads, value_heads, head_size, taps;
} delta_shape;

typedef struct family family;

/* A model's hyperparameters, checked against the limits above. */
typedef struct model_shape {
    const family *family;
    int layers, width, ffn_width, vocabulary, context;
    int heads, kv_heads, head_size;
    int experts, experts_used, expert_width; /* 0 in a dense model; a shared expert has ffn_width */
    bool shares_among_used;                  /* see experts_op */
    float epsilon;
    bool tied;       /* the embedding also serves as the output matrix */
    int token_types; /* an encoder's: they tell the two texts of a pair apart */
    pooling pooling;
    bool normalizes; /* embeddings are scaled to length 1 */
    rope_settings rope;
    float long_rope[2][MODEL_MAX_PAIRS]; /* a config's divisors for short and for long contexts */
    bool sees_images;                    /* a batch may give vectors in place of tokens */
    int deepstack;         /* that many more of them are added, one after each of the first layers */
    float attention_scale; /* 0: one over the root of the head size */
    float logit_cap;       /* see scale_op */
    int window;
    attention_shape local; /* for the layers that have the window */
    delta_shape delta;
    /* Which layers see only the window, and which have the delta rule in place of attention. */
    uint8_t windowed[MODEL_MAX_LAYERS + 1], recurrent[MODEL_MAX_LAYERS + 1];
    bool keys_are_values;      /* layers without the window need no matrix for values */
    int shared_kv_layer_count; /* this many last layers read the cache of the last earlier one of their kind
                                */
    int shared_kv_ffn_width;   /* of those layers */
    int side_width;            /* of the input that each layer gets from the token itself */
    int mtp_layers; /* 0 or 1: a layer after the last one, which guesses the token after the next */
} model_shape;

/* What differs from one layer to the next. */
typedef struct layer_shape {
    int kv_heads, head_size, ffn_width, window;
    bool recurrent;
    int kv_source_layer; /* the layer whose cache it reads: usually itself */
} layer_shape;

layer_shape shape_of_layer(const model_shape *shape, int layer);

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

typedef enum extent {
    EXTENT_NONE,
    EXTENT_WIDTH,
    EXTENT_FFN,
    EXTENT_VOCABULARY,
    EXTENT_CONTEXT,
    EXTENT_HEAD,
    EXTENT_QUERIES,
    EXTENT_KEYS,
    EXTENT_QKV,
    EXTENT_EXPERTS,
    EXTENT_EXPERT_FFN,
    EXTENT_TOKEN_TYPES,
    EXTENT_ONE,
    EXTENT_TWO_WIDTHS,
    EXTENT_TWO_FFNS,
    EXTENT_GATED_QUERIES,
    EXTENT_SIDE,
    EXTENT_ALL_SIDES,
    EXTENT_DELTA_HEAD,
    EXTENT_TAPS,
    /* Along these three, GGUF deals the value heads out to the key heads in turn; the source, in runs. */
    EXTENT_DELTA_HEADS,
    EXTENT_DELTA_VALUES,
    EXTENT_DELTA_QKV,
} extent;

enum {
    RULE_BIAS = 1,          /* has a .bias beside its .weight */
    RULE_OPTIONAL_BIAS = 2, /* may have one */
    RULE_UNLESS_TIED = 4,
    RULE_TRANSPOSED = 8,   /* the source stores {outputs, inputs} the other way round */
    RULE_INTERLEAVED = 16, /* GGUF orders each head's rows as rope pairs, the source as two halves */
    /* GGUF stacks one matrix an expert. The source has one tensor each, numbered at '#', or one for all. */
    RULE_EXPERTS = 1 << 5,
    RULE_FIRST_HALF = 1 << 6, /* of each matrix in that one for all */
    RULE_SECOND_HALF = 1 << 7,
    RULE_WHOLE_NAMES = 1 << 8, /* neither name gets ".weight" */
    RULE_PLUS_ONE = 1 << 9,    /* GGUF holds 1 + x */
    RULE_MINUS_EXP = 1 << 10,  /* GGUF holds -exp(x) */
    RULE_IF_ATTENDS = 1 << 11,
    RULE_IF_RECURRENT = 1 << 12,
    RULE_IF_SIDE = 1 << 13,
    RULE_IF_CACHES = 1 << 14, /* in a layer that borrows its cache, files may hold it to no purpose */
    RULE_UNLESS_KEYS_ARE_VALUES = 1 << 15,
};

/* One module. Names leave out ".weight"; in a layer's table, also "blk.N." and the source's layer prefix. */
typedef struct tensor_rule {
    const char *name, *source;
    extent columns, rows; /* rows is EXTENT_NONE for a vector */
    unsigned flags;
} tensor_rule;

/* How a config says which layers have a sliding window, unless it lists `layer_types`. */
typedef enum window_style {
    WINDOWS_NEVER,
    WINDOWS_EVERYWHERE, /* if sliding_window is set */
    WINDOWS_SWITCHED,   /* if use_sliding_window is set too, from layer max_window_layers on */
    WINDOWS_PERIODIC,   /* all but every sixth layer; these have sizes and a rope of their own */
} window_style;

typedef struct builder builder;

/* Lists are separated by spaces, and tables end with a zeroed row. */
struct family {
    const char *architecture;                 /* GGUF's general.architecture */
    const char *model_types;                  /* config.json's */
    const char *model_switch;                 /* NULL, or a config key that must be true as well */
    const config_key *config, *expert_config; /* the second is NULL in a dense family */
    const config_key *own_config; /* NULL, or more keys, which replace those for the same fields */
    const char *activations;      /* the config values that name the activation which `emit_layer` uses */
    /* Config keys, as "key=value", with the one value that we implement. */
    const char *assumed;
    /* Each may be NULL. They fill in what the tables cannot, from the text model's config or for a GGUF. */
    bool (*finish_config)(model_shape *shape, const json_t *config, error *err);
    void (*finish_metadata)(model_shape *shape);
    bool centered_norms, uses_rope, rope_halves;
    int rope_sections[ROPE_AXES]; /* the default; only a family that has them sees images */
    bool has_deepstack, has_delta;
    bool gated_attention, normed_values; /* see attention_op */
    bool scaled_embedding;               /* by the root of the width */
    bool encoder;   /* attends in both directions, and norms the stream itself; has no head */
    bool needs_bos; /* before any text, even if its tokenizer leaves that to the chat template */
    bool gguf_only; /* cannot be written as MLX */
    window_style windows;
    const char *source_root;   /* "model.": checkpoints may leave it out */
    const char *source_layers; /* "layers." */
    const char *source_unused; /* endings of source tensors that are not weights */
    /* NULL, or the modules beside the text model in a checkpoint whose config has a `text_config`. */
    const char *source_towers;
    const char *source_mtp; /* NULL, or the root of the predictor's tensors */
    const tensor_rule *tensors, *layer_tensors;
    const tensor_rule *classifier_tensors; /* what POOLING_RANK adds; NULL if it is not supported */
    const tensor_rule *mtp_tensors;        /* what the predictor has beyond a layer's */
    void (*emit_layer)(builder *b);
};

/* NULL, with a message that lists what is supported, for a name that no family has. */
const family *family_for_model_type(const char *name, const json_t *config, error *err);
const family *family_for_architecture(const char *name, bool has_experts, error *err);

/* `path` names config.json in messages. */
bool shape_from_config(model_shape *shape, const json_t *config, const char *path, error *err);
/* Adds what sentence-transformers' files in the folder say, if there are any. */
bool shape_read_modules(model_shape *shape, const char *folder, error *err);
/* Sets general.architecture and the keys under it. */
void shape_to_metadata(const model_shape *shape, metadata *meta);
/* `vocabulary` and `tied` follow from the tensors, so model_open() is the one to fill them. */
bool shape_from_metadata(model_shape *shape, const metadata *meta, const char *path, error *err);

/* Fills the sizes that follow from others, and fails on any that is out of range or inconsistent. */
bool shape_complete(model_shape *shape, error *err);

/* From `first` on, each `span` of indices is made of runs of `unit`. The source keeps them in `ways` groups,
 * and GGUF takes a run from each group in turn. A zeroed one changes nothing. */
typedef struct reordering {
    size_t first, span, unit, ways;
} reordering;

/* The source's index for GGUF's. */
static inline size_t reordered(const reordering *order, size_t index) {
    if (!order->span || index < order->first)
        return index;
    size_t within = (index - order->first) % order->span, run = within / order->unit;
    return index - within + run % order->ways * (order->span / order->ways) +
           run / order->ways * order->unit + within % order->unit;
}

/* One tensor of a model's GGUF. */
typedef struct tensor_spec {
    const char *name;
    const char *sources[4]; /* a checkpoint's possible names for it, with '#' for an expert's number; NULL if
                               generated */
    int dim_count;
    uint64_t dims[TENSOR_MAX_DIMS]; /* GGUF's: dims[0] is the row length; unused ones are 1 */
    bool optional;
    bool idle; /* optional, and never read */
    bool transposed;
    unsigned flags; /* its rule's */
    reordering row_order, column_order;
    const float *generated; /* the values of a tensor that has no source */
} tensor_spec;

typedef ARRAY(tensor_spec) tensor_specs;

/* Appends every tensor that the model can have, in file order. Strings and values go in `mem`. */
bool shape_list_tensors(const model_shape *shape, arena *mem, tensor_specs *out, error *err);
/* Whether a checkpoint's tensor may be left out. Any other that no spec names is an unsupported feature. */
bool family_ignores_source(const family *fam, const char *source_name);
bool family_source_is_mtp(const family *fam, const char *source_name);

/* Puts each row's values in GGUF's order. `spare` has room for one row. */
void spec_order_columns(const tensor_spec *spec, float *rows, size_t count, float *spare);
