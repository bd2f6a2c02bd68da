/* A teacher file, against which the fixture is then judged. JSON is a receipt if it has a "format", and else
 * a contract. All hashes are mended first. */
#include "fuzz.h"

#include "eval/contract/evaluation.h"
#include "eval/contract/selection.h"

static digest claimed_plan;

/* The linker puts this in the real one's place: a plan can't be hashed before it is parsed. */
bool __wrap_teacher_plan_hash(const teacher_plan *plan, digest *out, error *err) {
    (void)plan, (void)err;
    *out = claimed_plan;
    return true;
}

static void mend_teacher(char *data, size_t size) {
    teacher_header header;
    digest whole;
    memcpy(&header, data, sizeof header);
    header.terms.size = size;
    claimed_plan = header.terms.plan;
    check(sha256_bytes(&header.terms, sizeof header.terms, &header.binding, &failure));
    memcpy(data, &header, sizeof header);
    check(sha256_bytes(data, size - sizeof whole, &whole, &failure));
    memcpy(data + size - sizeof whole, &whole, sizeof whole);
}

static void try_teacher(const uint8_t *data, size_t size) {
    char *copy = arena_copy(&input_memory, data, size);
    if (size >= sizeof(teacher_header) + sizeof(digest))
        mend_teacher(copy, size);
    teacher t;
    if (explained(teacher_open(&t, scratch_file("a.teacher", copy, size), &failure) &&
                  teacher_plan_spelling(&t.plan, fixture_tokenizer(), &t.header.origin.spelling, &failure))) {
        evaluation job = {FIXTURE_MODEL, &t, .backend = {.device = DEVICE_CPU, .threads = 1}};
        json_t *result = evaluate(&job, &failure);
        explained(result);
        json_decref(result);
    }
    teacher_close(&t);
}

static void rehash(json_t *object) {
    if (json_object_del(object, "sha256") == 0)
        json_decref(content_hash_add(json_incref(object)));
}

static const char *write_receipt(json_t *receipt) {
    rehash(json_object_get(receipt, "recipe"));
    rehash(json_object_get(receipt, "hardware"));
    rehash(receipt);
    const mapped_file *artifact = fixture_model()->file->parts;
    scratch_file(file_base_name(FIXTURE_MODEL), artifact->data, artifact->size);
    return scratch_json("receipt.json", receipt);
}

static void try_selection(json_t *json) {
    bool is_receipt = json_member(json, "format");
    const char *receipts[] = {FIXTURE("tiny.receipt.json"), is_receipt ? write_receipt(json) : NULL};
    const char *path = is_receipt ? FIXTURE("contract.json") : scratch_json("contract.json", json);
    scratch_json("cases.jsonl", json_member(json, "suites") ? json_member(json, "suites") : json);
    contract terms;
    json_t *verdict = contract_read(&terms, path, &failure)
                          ? selection_decide(&terms, receipts, 1 + is_receipt, &failure)
                          : NULL;
    explained(verdict && selection_check_winner(verdict, &failure));
    json_decref(verdict);
    contract_free(&terms);
}

void fuzz_teacher(const uint8_t *data, size_t size, json_t *json) {
    if (json)
        try_selection(json);
    else
        try_teacher(data, size);
}
