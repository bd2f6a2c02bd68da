/* A split, which is opened, run and joined. A JSON array is its manifests, for which stages are then cut.
 * Other input stands in for one of the fixture's stages. Content hashes are mended. */
#include "fuzz.h"

#include "cluster/place.h"
#include "cluster/shard.h"
#include "cluster/split.h"

enum {
    MOST_STAGES = 3,
};

static const char *stage_name(const char *root, int index, const char *ending) {
    return arena_printf(&input_memory, "%s" SHARDS_FOLDER "/halves/" STAGE_NAME_FORMAT, root, index, ending);
}

static void write_manifest(int index, json_t *value) {
    digest content;
    char hex[DIGEST_HEX_SIZE];
    if (sha256_file(scratch_path(stage_name("", index, STAGE_WEIGHTS)), &content, NULL))
        json_object_set_new(value, "content_sha256", json_string(digest_hex(&content, hex)));
    scratch_json(stage_name("", index, STAGE_MANIFEST), value);
}

static void cut_stage(int index, json_t *value) {
    manifest stage;
    if (manifest_from_json(&stage, value, NULL))
        shard_write(scratch_path(stage_name("", index, STAGE_WEIGHTS)), fixture_model(), &stage, NULL);
    write_manifest(index, value);
}

/* Only the first stage has a tokenizer. */
static void replace_stage(const uint8_t *data, size_t size) {
    int replaced = !memmem(data, size, "tokenizer.ggml", strlen("tokenizer.ggml"));
    for (int i = 0; i < 2; i++) {
        buffer kept = {0};
        json_t *value = json_read_object(stage_name(FIXTURE("split/"), i, STAGE_MANIFEST), &failure);
        check(value && file_read(&kept, stage_name(FIXTURE("split/"), i, STAGE_WEIGHTS), SIZE_MAX, &failure));
        scratch_file(stage_name("", i, STAGE_WEIGHTS), i == replaced ? (const char *)data : kept.data,
                     i == replaced ? size : kept.size);
        write_manifest(i, value);
        json_decref(value);
        buffer_free(&kept);
    }
}

void fuzz_shard(const uint8_t *data, size_t size, json_t *json) {
    for (size_t i = 0; i < MIN(json_array_size(json), MOST_STAGES); i++)
        cut_stage((int)i, json_array_get(json, i));
    if (!json)
        replace_stage(data, size);
    split_set set;
    if (explained(split_open(&set, scratch_path("."), NULL, &failure))) {
        for (int i = 0; i < set.count; i++)
            model_exercise(set.shards[i]);
        explained(shard_join(scratch_path("joined.gguf"), set.shards, set.count, &failure));
    }
    split_close(&set);
}
