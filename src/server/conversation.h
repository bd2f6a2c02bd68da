/* Building the internal request's messages, tools and constraint, for every dialect. */
#pragma once

#include "server/dialect.h"

/* Takes over a value and frees it with the request. Returns it, or NULL if memory ran out. */
json_t *conversation_keep(api_request *out, json_t *value, problem *why);

/* The role as templates know it, or NULL. */
const char *conversation_role(const char *role);
/* Appends an empty message and returns it (not a new reference); NULL if memory ran out. */
json_t *conversation_add(api_request *out, const char *role, problem *why);
/* NULL if there is none yet. */
json_t *conversation_last(const api_request *out);
/* Adds a string, a part or an array of them to a message's "content" or "reasoning_content": texts a line
 * each, and images as their marks. A part that can't be used is a 400 that names `field`, or a note in a
 * tool's result or an earlier turn. */
bool conversation_extend(api_request *out, json_t *message, const char *key, const json_t *content,
                         const char *field, problem *why);
/* Appends a whole message. */
bool conversation_add_text(api_request *out, const char *role, const json_t *content, const char *field,
                           problem *why);
/* `result` has its content, if any, under `key`, and may have "is_error". */
bool conversation_add_result(api_request *out, const char *call_id, const json_t *result, const char *key,
                             problem *why);
/* `arguments` is an object, or its JSON text. */
bool conversation_add_call(json_t *message, const char *id, const char *name, const json_t *arguments,
                           problem *why);
/* The reply continues the last message if that is the assistant's text, and is a new one otherwise. */
void conversation_continue_assistant(api_request *out);
/* After the last message. Joins the lines, since every template takes one string. */
bool conversation_finish(api_request *out, problem *why);

/* Calls `read` for each item of an array, and makes a refusal say which one it was. */
typedef bool item_reader(const json_t *item, api_request *out, problem *why);
bool conversation_read_each(const json_t *body, const char *field, item_reader *read, api_request *out,
                            problem *why);
/* The same for the messages, of which it tells the earlier turns from the current one. */
bool conversation_read_history(const json_t *body, const char *field, item_reader *read, api_request *out,
                               problem *why);

/* `definition` has "description", "strict", "defer_loading" and the schema, which is under `schema_key`. */
bool conversation_add_tool(api_request *out, const char *name, const json_t *definition,
                           const char *schema_key, problem *why);
/* The same for a tool that the messages bring in. It is deferred, and replaces a deferred one of its name. */
bool conversation_load_tool(api_request *out, const char *name, const json_t *definition,
                            const char *schema_key, problem *why);
/* A line of text that shows the model a tool where the conversation loads it. A tool that was removed can be
 * called again. NULL if memory ran out. */
json_t *conversation_describe_tool(api_request *out, const char *name);
/* Rules out calls of a tool, and returns a line that tells the model. The prompt still lists the tool, so
 * that it stays cached. NULL if memory ran out. */
json_t *conversation_remove_tool(api_request *out, const char *name);
/* Lists the deferred tools like the others. For a request that counts on the provider's tool search, which is
 * not run here. */
void conversation_list_deferred_tools(api_request *out);
/* For a tool that the provider would run, such as a web search: agents offer those unasked. Always true. */
bool conversation_skip_tool(const json_t *tool);
/* `mode` is auto, none or required; a `name` asks for one call of that tool. Call it after the tools. */
bool conversation_choose_tool(api_request *out, const char *mode, const char *name, problem *why);
/* OpenAI's "tool_choice" and "parallel_tool_calls". */
bool conversation_read_choice(const json_t *body, api_request *out, problem *why);

/* Refuses a second one. `field` must last as long as the request. */
bool conversation_set_constraint(api_request *out, constraint_kind kind, const json_t *value,
                                 const char *field, problem *why);
/* NULL is fine for `format`. `field` says where it was. */
bool conversation_read_format(const json_t *format, const char *field, api_request *out, problem *why);
/* "response_format", and the fields of llama.cpp and vLLM for a schema, a grammar, a regex or choices. */
bool conversation_read_constraint(const json_t *body, api_request *out, problem *why);
/* The effort that `holder` has under `key`, and the body's thinking budget and template variables. */
bool conversation_read_thinking(const json_t *body, const json_t *holder, const char *key, api_request *out,
                                problem *why);
/* Call it after that. Off also stops a model whose template has no switch. */
void conversation_switch_thinking(api_request *out, bool on);
