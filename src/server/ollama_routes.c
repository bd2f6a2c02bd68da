#include "server/ollama_routes.h"

#include <stdio.h>

#include "base/report.h"
#include "base/util.h"
#include "server/events.h"
#include "server/fields.h"
#include "server/ollama.h"

/* Clients decide by this number whether they may send tools, `think` and `logprobs`. */
#define API_VERSION "0.13.0"
#define CENTURY_SECONDS 3.15e9 /* stands for never */

static bool choose_model(call *self) {
    return call_choose_model(self) && ollama_read_keep_alive(self->body, &self->idle_seconds, self->why);
}

bool ollama_answer_generation(call *self) {
    registry *models = self->server->models;
    if (!choose_model(self))
        return false;
    if (!ollama_is_empty(self->route->api, self->body))
        return call_acquire_model(self) && call_generate(self);
    bool unloads = self->idle_seconds == 0;
    if (unloads)
        registry_expire(models, self->model);
    return (unloads || call_acquire_model(self)) &&
           call_send_json(
               self, ollama_empty_reply(self->route->api, self->model_name, unloads ? "unload" : "load"));
}

bool ollama_answer_embed(call *self) {
    return choose_model(self) && call_acquire_model(self) && call_pool(self, ollama_embed);
}

bool ollama_answer_embeddings(call *self) {
    return choose_model(self) && call_acquire_model(self) && call_pool(self, ollama_embed_one);
}

static json_t *details_object(const model_facts *facts) {
    bool is_large = facts->parameters >= 1000000000;
    json_t *size =
        json_sprintf(is_large ? "%.1fB" : "%.2fM", (double)facts->parameters / (is_large ? 1e9 : 1e6));
    return json_pack("{s:s, s:s, s:o, s:[o], s:o, s:s}", "parent_model", "", "format", "gguf", "family",
                     json_text_of(facts->family), "families", json_text_of(facts->family), "parameter_size",
                     size, "quantization_level", facts->quant);
}

static json_t *model_object(const registry *models, int index, const char *name) {
    const model_facts *facts = registry_facts(models, index);
    char hex[DIGEST_HEX_SIZE];
    digest_hex(&facts->identity, hex);
    return json_pack("{s:o, s:o, s:o, s:I, s:s, s:o}", "name", json_text_of(name), "model",
                     json_text_of(name), "modified_at", events_time(facts->modified), "size",
                     (json_int_t)facts->file_bytes, "digest", hex, "details", details_object(facts));
}

/* Programs look for their model's name here before they use it, so an alias is listed as Ollama lists a copy.
 */
bool ollama_answer_tags(call *self) {
    json_t *list = json_array();
    const registry *models = self->server->models;
    for (int i = 0; i < registry_count(models); i++) {
        for (int k = 0; registry_listed_name(models, i, k); k++)
            list = json_appended(list, model_object(models, i, registry_listed_name(models, i, k)));
        name_list aliases = registry_listing(models, i)->aliases;
        for (size_t k = 0; k < aliases.count; k++)
            list = json_appended(list, model_object(models, i, aliases.items[k]));
    }
    return call_send_json(self, json_pack("{s:o}", "models", list));
}

bool ollama_answer_ps(call *self) {
    registry *models = self->server->models;
    json_t *list = json_array();
    for (int i = 0; i < registry_count(models); i++) {
        model_status status = registry_status(models, i);
        if (!status.loaded)
            continue;
        json_t *object = model_object(models, i, registry_name(models, i));
        json_put(&object, "size",
                 json_integer((json_int_t)MAX(registry_facts(models, i)->file_bytes, status.gpu_bytes)));
        json_put(&object, "size_vram", json_integer((json_int_t)status.gpu_bytes));
        json_put(&object, "context_length", json_integer(status.context));
        json_put(&object, "expires_at",
                 events_time(time(NULL) + (time_t)MIN(status.seconds_left, CENTURY_SECONDS)));
        list = json_appended(list, object);
    }
    return call_send_json(self, json_pack("{s:o}", "models", list));
}

/* Older clients say "name". */
static bool read_name(call *self, const char **name) {
    return call_read_body(self) && field_needed(self->body,
                                                json_member(self->body, "name") &&
                                                        !json_string_length(json_member(self->body, "model"))
                                                    ? "name"
                                                    : "model",
                                                name, self->why);
}

bool ollama_answer_show(call *self) {
    registry *models = self->server->models;
    const char *name;
    if (!read_name(self, &name) || !call_find_model(self, name))
        return false;
    error err;
    account_switch(NULL); /* a card is made once, and kept */
    json_t *card = registry_card(models, self->model, &err);
    account_switch(&self->memory);
    if (!card)
        return refuse_error(self->why, &err);
    const model_facts *facts = registry_facts(models, self->model);
    int context = registry_status(models, self->model).context;
    char context_key[sizeof facts->family + 16];
    snprintf(context_key, sizeof context_key, "%s.context_length", facts->family);
    /* Clients size their prompts by this key, so it is the context that is served and not the model's own. */
    json_t *info = json_copy(json_member(card, "model_info"));
    json_put(&info, context_key, json_integer(context));
    json_put(&info, "general.parameter_count", json_integer((json_int_t)facts->parameters));
    json_t *shown = json_pack(
        "{s:O, s:O, s:o, s:o, s:o, s:o, s:s}", "capabilities", json_member(card, "capabilities"), "template",
        json_member(card, "template"), "model_info", info, "details", details_object(facts), "modified_at",
        events_time(facts->modified), "parameters", json_sprintf("num_ctx %d", context), "modelfile", "");
    charge_or_refuse(2 * json_string_length(json_member(card, "template")), self->why);
    return call_send_json(self, shown);
}

/* Many programs pull their model before they use it, so one that is listed counts as pulled. */
bool ollama_answer_pull(call *self) {
    const char *name;
    if (!read_name(self, &name))
        return false;
    if (registry_find_name(self->server->models, name) < 0)
        return refuse(self->why, 404, "model_not_found",
                      "a request never starts a download; start the server with '%.100s' among its models or "
                      "their aliases",
                      name);
    return call_send_json(self, json_pack("{s:s}", "status", "success"));
}

bool ollama_answer_version(call *self) {
    return call_send_json(self, json_pack("{s:s, s:s}", "version", API_VERSION, "ingot", INGOT_VERSION));
}
