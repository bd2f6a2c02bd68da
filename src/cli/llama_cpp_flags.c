#include "cli/llama_cpp_flags.h"

#include <string.h>

#include "base/util.h"

/* Every list here is words between spaces. A word that ends in '*' stands for all that start with it. */
#define ON "on 1 true enabled auto"
#define OFF "off 0 false disabled"
#define RUNNERS "run serve bench imatrix eval"
#define SWITCH NULL

/* Flags that name what ingot does anyway. A SWITCH stands alone, or before a word of ON. */
static const struct {
    const char *commands, *names, *values;
} defaults[] = {
    {RUNNERS, "-fa --flash-attn --mmap -mmp -kvo --kv-offload --repack --op-offload -fit --fit", SWITCH},
    {RUNNERS, "--no-context-shift -ndio --no-direct-io --no-escape --no-perf", SWITCH},
    {RUNNERS, "-nkvo --no-kv-offload -nopo --no-op-offload -dio --direct-io", OFF},
    {RUNNERS, "-sm --split-mode", "none"},
    {RUNNERS, "-mg --main-gpu", "0"},
    {"run serve", "--jinja --no-warmup --mmproj-auto --mmproj-offload", SWITCH},
    {"run serve", "--reasoning-format", "auto deepseek"},
    {"run serve", "--mirostat --dynatemp-range --cache-reuse", "0 0.0"},
    {"run serve", "--typical --typical-p", "1 1.0"},
    {"run", "-cnv --conversation --no-display-prompt", SWITCH},
    {"serve", "-cb --cont-batching -kvu --kv-unified --cache-prompt --metrics --ui --webui --no-slots",
     SWITCH},
    {"serve", "--embedding --embeddings --rerank --reranking --models-autoload", SWITCH},
    {"imatrix", "--no-ppl", SWITCH},
    {"imatrix", "--output-format", "gguf"},
    {"tokenize", "--stdin --no-escape --log-disable", SWITCH},
};

/* The first row that fits counts. NULL stands for all commands. */
static const struct {
    const char *commands, *names, *advice;
} advice[] = {
    {"serve",
     "--dry-sequence-breaker --ignore-eos -r --reverse-prompt -l --logit-bias --grammar --grammar-file -j "
     "--json-schema "
     "-jf --json-schema-file",
     "send it as a field of each request"},
    {"run", "-sysf --system-prompt-file", "use `--system \"$(cat FILE)\"`"},
    {"run", "-st --single-turn -i --interactive -if --interactive-first -mli --multiline-input",
     "with `-p` there is one answer, and without it a chat"},
    {"run", "-bf --binary-file", "use `-f`"},
    {"run", "-np --parallel", "use `ingot serve` for several sequences at once"},
    {"bench", "-o --output -oe --output-err", "use `--json`"},
    {"convert", "--leave-output-tensor", "use `--output-tensor-type f16`"},
    {"convert", "--keep-split", "use `--split-max-size`"},
    {"convert", "--tensor-type-file", "repeat `--tensor-type`"},
    {"convert", "--include-weights --exclude-weights --prune-layers", "ingot has nothing like it"},
    {NULL, "-hff --hf-file -mu --model-url -dr --docker-repo",
     "name the model as `hf://org/repo@main/file.gguf`, or download the file first"},
    {NULL, "-hft --hf-token", "set `HF_TOKEN`"},
    {NULL, "--offline", "set `HF_HUB_OFFLINE=1`"},
    {NULL, "--api-key-file", "put the key in `INGOT_API_KEY`"},
    {NULL, "--models-max --no-models-autoload",
     "name several models, which load on demand within `--memory-budget`"},
    {NULL,
     "--slot-save-path --prompt-cache --prompt-cache-all --prompt-cache-ro -sps --slot-prompt-similarity "
     "--cache-reuse --cache-idle-slots --no-cache-idle-slots",
     "any prefix that was seen before is reused, and `--cache-dir` keeps them across restarts"},
    {NULL,
     "-cram --cache-ram -ctxcp --ctx-checkpoints --swa-checkpoints -cpent --checkpoint-every-n-tokens "
     "--swa-full",
     "size the caches with `--pool-tokens` and `--snapshot-memory`"},
    {NULL, "--lora --lora-scaled --lora-init-without-apply",
     "serve the adapter with `ingot serve --lora NAME=PATH`, or merge it with `ingot convert --lora FOLDER`"},
    {NULL, "--override-kv --rope-* --yarn-* --pooling --embd-normalize",
     "the model's file decides; change its keys with `ingot patch --set`"},
    {NULL, "--chat-template --no-jinja", "templates are always Jinja; give one with `--chat-template-file`"},
    {NULL,
     "--reasoning-format --reasoning-budget-message --skip-chat-parsing --no-skip-chat-parsing -sp --special",
     "a chat's reasoning and tool calls are always parsed; a raw prompt gives the text as it was written"},
    {NULL,
     "-fa --flash-attn -nocb --no-cont-batching -no-kvu --no-kv-unified -nr --no-repack --no-ui --no-webui",
     "that is always on"},
    {NULL, "--context-shift --keep", "a prompt that is too long is refused, never cut; raise `-c`"},
    {NULL, "--api-prefix --path --reuse-port", "use a reverse proxy"},
    {NULL, "-sm --split-mode -ts --tensor-split -mg --main-gpu --rpc",
     "a process uses one GPU, which `CUDA_VISIBLE_DEVICES` picks; `ingot split` cuts a model for several"},
    {NULL,
     "-ot --override-tensor -fit --fit -fitt --fit-target -fitc --fit-ctx -nkvo --no-kv-offload --no-host "
     "-nopo --no-op-offload --no-mmproj-offload",
     "placement is automatic; steer it with `--gpu-memory`, `-ngl` or `--n-cpu-moe`"},
    {NULL, "--mlock --mmap -mmp --no-mmap -dio --direct-io",
     "weights are held in memory as far as they fit, and `--weight-memory` limits that"},
    {NULL, "--numa -C -Cr -Cb -Crb --cpu-* --prio --prio-batch --poll --poll-batch",
     "start ingot under `numactl`, `taskset` or `nice`"},
    {NULL, "-tb --threads-batch --threads-http", "`-t` sets the threads for all the work"},
    {NULL, "-hfd -hfrd --spec-draft-hf --hf-repo-draft", "use `--draft org/repo`"},
    {NULL,
     "--spec-* --spec-draft-p-min --draft-p-min --draft-p-split -ngld --gpu-layers-draft "
     "--n-gpu-layers-draft "
     "-devd --device-draft -ctkd -ctvd --cache-type-k-draft --cache-type-v-draft -td --threads-draft -tbd "
     "--threads-batch-draft -otd --override-tensor-draft -cmoed -ncmoed --n-cpu-moe-draft -Cd -Crd -Cbd "
     "--prio-draft --prio-batch-draft --poll-draft --poll-batch-draft -lcs -lcd --lookup-cache-*",
     "drafting tunes itself, on the model's device; `--draft-max` and `--spec-type` steer it"},
    {NULL,
     "--mirostat --mirostat-* --typical --typical-p --top-nsigma --top-n-sigma --dynatemp-* --adaptive-* "
     "--samplers --sampler-seq --sampling-seq",
     "ingot has no such sampler, and applies its own in one order"},
    {NULL, "--log-* --no-log-* -lv --verbosity --verbose-prompt --perf",
     "the log goes to standard error, and `-v` adds details"},
    {NULL, "-cl --cache-list", "use `ingot cache list`"},
    {NULL, "--list-devices", "use `ingot doctor`"},
    {NULL, "--completion-bash", "use `ingot completions bash`"},
    {NULL, "-mmu --mmproj-url --no-mmproj-auto", "use `--mmproj FILE` or `--no-mmproj`"},
    {NULL, "--slots --props", "see `/metrics` and `/v1/models`"},
    {NULL, "--embd-* --fim-* --gpt-* --vision-*", "name the model itself, as `org/repo:quant`"},
    {RUNNERS,
     "-dt --defrag-thold --check-tensors --warmup -bs --backend-sampling --usage --license --version --tags",
     "leave it out"},
    {RUNNERS,
     "--control-vector* -e --escape --dry-sequence-breaker -l --logit-bias --spm-infill --tools --media-path "
     "--ui-* "
     "--webui-* --no-ui-* --no-webui-* --prefill-assistant --no-prefill-assistant -mv "
     "--model-vocoder --tts-* -hfv -hfrv --hf-repo-v -hffv --hf-file-v --audio -co --color --simple-io "
     "--display-prompt --show-timings --no-show-timings --in-prefix* --in-suffix",
     "ingot has nothing like it"},
};

static const struct {
    const char *names, *theirs, *ours;
} values[] = {
    {"-ngl --gpu-layers --n-gpu-layers", "auto", "-1"},
    {"-ngl --gpu-layers --n-gpu-layers", "all", "9999"},
    {"-dev --device", "none", "cpu"},
    {"-dev --device", "CUDA0", "cuda"},
    {"-dev --device", "Vulkan0", "vulkan"},
    {"-t --threads -np --parallel", "-1", NULL},
};

static bool list_has(const char *list, const char *word, bool by_family) {
    for (const char *at = list; *at; at += strspn(at, " ")) {
        size_t length = strcspn(at, " ");
        bool is_family = at[length - 1] == '*';
        if (strncmp(at, word, length - is_family) == 0 && (is_family ? by_family : !word[length]))
            return true;
        at += length;
    }
    return false;
}

static bool has(const char *list, const char *word) {
    return word && list_has(list, word, false);
}

bool llama_cpp_names_default(const llama_cpp_use *use, bool *takes_next) {
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        if (!has(defaults[i].commands, use->command) || !has(defaults[i].names, use->name))
            continue;
        bool is_switch = defaults[i].values == SWITCH;
        *takes_next = !use->value && (!is_switch || has(ON " " OFF, use->next));
        const char *value = *takes_next ? use->next : use->value;
        return is_switch ? !value || has(ON, value) : has(defaults[i].values, value);
    }
    return false;
}

const char *llama_cpp_advice(const llama_cpp_use *use, bool may_be_typo) {
    for (size_t i = 0; i < COUNT_OF(advice); i++)
        if ((!advice[i].commands || has(advice[i].commands, use->command)) &&
            list_has(advice[i].names, use->name, !may_be_typo))
            return advice[i].advice;
    for (size_t i = 0; i < COUNT_OF(defaults); i++)
        if (has(defaults[i].commands, use->command) && has(defaults[i].names, use->name))
            return "ingot takes it only with the value that is its own default";
    return NULL;
}

const char *llama_cpp_translate(const char *name, const char *value) {
    for (size_t i = 0; i < COUNT_OF(values); i++)
        if (has(values[i].names, name) && has(values[i].theirs, value))
            return values[i].ours;
    return value;
}
