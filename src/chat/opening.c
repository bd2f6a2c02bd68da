#include "chat/opening.h"

#include <ctype.h>
#include <string.h>

static size_t without_trailing_space(const char *text, size_t size) {
    while (size && isspace((uint8_t)text[size - 1]))
        size--;
    return size;
}

/* Whether the template's own text has the phrase just before `end`, whitespace aside. */
static bool ends_with(const chat_prompt *prompt, size_t end, const phrase *words) {
    if (!phrase_is_set(words))
        return false;
    size_t size = strlen(words->forms[0]);
    end = without_trailing_space(prompt->text.data, end);
    return end >= size && memcmp(prompt->text.data + end - size, words->forms[0], size) == 0 &&
           !prompt->mask.data[end - size];
}

/* The content of the last message, or its last text part. */
static meta_string last_text(const json_t *messages) {
    const json_t *content = json_member(json_array_get(messages, json_array_size(messages) - 1), "content");
    const json_t *text = content;
    for (size_t i = json_array_size(content); i-- > 0 && !json_is_string(text);)
        text = json_member(json_array_get(content, i), "text");
    return json_is_string(text) ? (meta_string){json_string_value(text), json_string_length(text)}
                                : (meta_string){"", 0};
}

/* As much of the text as the prompt ends with: a template may trim it, or set its thinking apart. */
static meta_string part_in_prompt(meta_string text, const chat_prompt *prompt) {
    const char *rendered = buffer_text(&prompt->text);
    size_t end = prompt->text.size, size = 0;
    if (without_trailing_space(rendered, end) == end)
        text.size = without_trailing_space(text.data, text.size);
    while (size < text.size && size < end && prompt->mask.data[end - size - 1] &&
           rendered[end - size - 1] == text.data[text.size - size - 1])
        size++;
    return (meta_string){text.data + text.size - size, size};
}

static reply_opening opening_before(const thinking_syntax *syntax, const chat_prompt *prompt,
                                    size_t continued) {
    size_t end = prompt->text.size - continued;
    if (!syntax || ends_with(prompt, end, &syntax->answer))
        return OPENING_ANSWER;
    if (ends_with(prompt, end, &syntax->open))
        return OPENING_THINKING;
    /* A continued message may open a thought after the template's empty one. And gpt-oss, the syntax with
     * `answer`, has the text that closes a thought before its first message too. */
    bool closed = !continued && !phrase_is_set(&syntax->answer) && ends_with(prompt, end, &syntax->close);
    return closed ? OPENING_AFTER_THINKING : OPENING_MAY_THINK;
}

void reply_find_opening(const chat_format *format, const chat_input *input, const chat_prompt *prompt,
                        reply_setting *setting) {
    setting->continued =
        input->continue_final_message ? part_in_prompt(last_text(input->messages), prompt) : (meta_string){0};
    setting->opening = opening_before(format->spelled_thinking, prompt, setting->continued.size);
}
