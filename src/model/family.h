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
    MODEL_MAX_VOCABULARY = 1 << 22,
    MODEL_MAX_CONTEXT = 1 << 24,
};

typedef enum rope_scaling {
    ROPE_PLAIN,
    ROPE_LINEAR,
    ROPE_YARN,
    ROPE_LLAMA3, /* only while converting: a GGUF holds it as the tensor rope_freqs.weight */
} rope_scaling;

typedef struct rope_settings {
    int dims; /* of a head that are turned */
    float base;
    rope_scaling scaling;
    float factor;
    int original_context;
    float beta_fast, beta_slow, attention_factor; /* YaRN */
    bool exact_ramp;                              /* YaRN: the ramp's ends are not rounded */
    float low_factor, high_factor;                /* Llama 3 */
} rope_settings;

/* How a model that gives embeddings makes one of an input's rows. Numbered as GGUF numbers them. */
typedef enum pooling {
    POOLING_NONE, /* the model generates text */
    POOLING_MEAN,
    POOLING_FIRST,
    POOLING_LAST,
    POOLING_RANK, /* a cross-encoder: a classifier turns the first row into a score */
} pooling;

typedef struct family family;

/* A model's hyperparameters, checked against the limits above. */
typedef struct model_shape {
    const family *family;
    int layers, width, ffn_width, vocabulary, context;
    int heads, kv_heads, head_size;
    int experts, experts_used, expert_width; /* 0 in a dense model */
    bool shares_among_used;                  /* see experts_op */
    float epsilon;
    bool tied;       /* the embedding also serves as the output matrix */
    int token_types; /* an encoder's: they tell the two texts of a pair apart */
    pooling pooling;
    bool normalizes; /* embeddings are scaled to length 1 */
    rope_settings rope;
    bool sees_images; /* a batch may give vectors in place of tokens */
    int deepstack;    /* that many more of them are added, one after each of the first layers */
    int window;
    uint8_t windowed[MODEL_MAX_LAYERS]; /* which layers see only the window */
} model_shape;

/* One config.json key: its spellings, the field that it fills and transformers' default. */
typedef struct config_key {
    const char *names; /* separated by spaces; with none, the fallback always holds */
    size_t offset;     /* in model_shape */
    enum {
        KEY_INT,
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
} extent;

enum {
    RULE_BIAS = 1,          /* has a .bias beside its .weight */
    RULE_OPTIONAL_BIAS = 2, /* may have one */
    RULE_UNLESS_TIED = 4,
    RULE_TRANSPOSED = 8,   /* the source stores {outputs, inputs} the other way round */
    RULE_INTERLEAVED = 16, /* GGUF orders each head's rows as rope pairs, the source as two halves */
    RULE_EXPERTS = 32, /* GGUF stacks one matrix an expert; the source has one tensor each, numbered at '#' */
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
} window_style;

typedef struct builder builder;

/* Lists are separated by spaces, and tables end with a zeroed row. */
struct family {
    const char *architecture;                 /* GGUF's general.architecture */
    const char *model_types;                  /* config.json's */
    const config_key *config, *expert_config; /* the second is NULL in a dense family */
    const char *activations; /* the config values that name the activation which `emit_layer` uses */
    /* Config keys, as "key=value", with the one value that we implement. */
    const char *assumed;
    bool centered_norms, uses_rope, rope_halves;
    bool encoder; /* attends in both directions, and norms the stream itself; has no head */
    window_style windows;
    const char *source_root;   /* "model.": checkpoints may leave it out */
    const char *source_layers; /* "layers." */
    const char *source_unused; /* endings of source tensors that are not weights */
    const tensor_rule *tensors, *layer_tensors;
    const tensor_rule *classifier_tensors; /* what POOLING_RANK adds; NULL if it is not supported */
    void (*emit_layer)(builder *b);
};

/* NULL, with a message that lists what is supported, for a name that no family has. */
const family *family_for_model_type(const char *name, error *err);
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

/* One tensor of a model's GGUF. */
typedef struct tensor_spec {
    const char *name;
    const char *sources[2]; /* a checkpoint's possible names for it, with '#' for an expert's number; NULL if
                               generated */
    int dim_count;
    uint64_t dims[TENSOR_MAX_DIMS]; /* GGUF's: dims[0] is the row length; unused ones are 1 */
    bool optional;
    bool transposed;
    int interleaved_head;   /* the head size if rows (a vector's values) are reordered, else 0 */
    const float *generated; /* the values of a tensor that has no source */
} tensor_spec;

typedef ARRAY(tensor_spec) tensor_specs;

/* Appends every tensor that the model can have, in file order. Strings and values go in `mem`. */
bool shape_list_tensors(const model_shape *shape, arena *mem, tensor_specs *out, error *err);
/* Whether a checkpoint's tensor may be left out. Any other that no spec names is an unsupported feature. */
bool family_ignores_source(const family *fam, const char *source_name);

/* The source row (for a vector, the source value) that goes at `row` in the GGUF. */
static inline size_t spec_source_row(const tensor_spec *spec, size_t row) {
    size_t head = (size_t)spec->interleaved_head;
    return head ? row - row % head + row % 2 * (head / 2) + row % head / 2 : row;
}
