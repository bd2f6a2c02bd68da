/* A chat template: compiled, probed for its way of calling tools, and rendered. */
#include "fuzz.h"

#include "chat/prompt.h"

static const char conversation[] =
    "{\"messages\": [{\"role\": \"system\", \"content\": \" Ünï <&> 'x'\\n\"},"
    " {\"role\": \"user\", \"content\": \"a, b\\u0000c\"},"
    " {\"role\": \"assistant\", \"content\": \"\", \"reasoning_content\": \"hm\", \"tool_calls\":"
    "  [{\"id\": \"1\", \"function\": {\"name\": \"f\", \"arguments\": {\"n\": -9223372036854775808}}}]},"
    " {\"role\": \"tool\", \"tool_call_id\": \"1\", \"content\": \"1e308\"},"
    " {\"role\": \"assistant\", \"content\": \"So \"}],"
    " \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {}}}],"
    " \"variables\": {\"i\": 9223372036854775807, \"x\": 1e308, \"s\": \" Héllo ΟΔΟΣ ﬁß İ\\n\","
    "  \"odd\": \"'\\\\\\u0000\", \"xs\": [3, 1, 2], \"nothing\": null,"
    "  \"d\": {\"b\": 1, \"A\": [null, true, 0.1], \"items\": \"key\", \"e\": {}},"
    "  \"people\": [{\"n\": \"bo\", \"age\": 30, \"pet\": {\"k\": \"cat\"}}, {\"n\": \"Al\", \"age\": 7}],"
    "  \"tree\": [{\"v\": 1, \"kids\": [{\"v\": 2}]}, {\"v\": 4}]}}";

void fuzz_template(const uint8_t *data, size_t size, json_t *json) {
    (void)json;
    static json_t *given;
    if (!given)
        given = json_parse(conversation, strlen(conversation), "", &failure);
    check(given);
    chat_template *chat = chat_template_compile((const char *)data, size, "template", &failure);
    if (!explained(chat))
        return;
    chat_input input = {.messages = json_member(given, "messages"),
                        .tools = json_member(given, "tools"),
                        .variables = json_member(given, "variables"),
                        .add_generation_prompt = size % 4 != 0,
                        .continue_final_message = size % 4 == 0,
                        .bos_token = "<s>"};
    chat_prompt prompt = {0};
    if (explained(chat_template_render(chat, &input, &prompt, &failure))) {
        check(prompt.mask.size == prompt.text.size);
        chat_format *format = chat_format_create(fixture_tokenizer(), chat, &failure);
        check(format);
        reply_setting setting;
        reply_options options = {.tools = json_member(given, "tools")};
        explained(reply_render_prompt(format, chat, &input, &options, &prompt, &setting, &failure));
        chat_format_free(format);
    }
    chat_prompt_free(&prompt);
    chat_template_free(chat);
}
