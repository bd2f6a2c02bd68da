#include "model/families/deepseek_chat.h"

/* The sentences are those that the models were trained on, so not a character may change. */
// clang-format off
#define SETTINGS \
    "{% set thinks = thinking if thinking is defined else enable_thinking | default(false) %}" \
    "{% set system = messages | selectattr('role', 'equalto', 'system') | map(attribute='content') | list %}" \
    "{% set seen = namespace(question=-1, role='') %}"

#define SYSTEM_TEXT \
    "{% for text in system %}{{ '' if loop.first else '\\n\\n' }}{{ text or '' }}{% endfor %}" \
    "{{ '\\n\\n' if tools and (system | length > 1 or system | select | list) }}"

#define SCHEMAS "{% for tool in tools if tool.type == 'function' %}{{ tool.function | tojson }}\n{% endfor %}"

#define EXAMPLE(outer, name) \
    "<｜DSML｜" outer ">\n" \
    "<｜DSML｜invoke name=\"$" name "\">\n" \
    "<｜DSML｜parameter name=\"$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE</｜DSML｜parameter>\n" \
    "...\n</｜DSML｜invoke>\n" \
    "<｜DSML｜invoke name=\"$" name "2\">\n...\n</｜DSML｜invoke>\n" \
    "</｜DSML｜" outer ">\n\n"

/* Jinja drops a newline that follows a tag, so those are in expressions. */
#define ANSWER(outer) \
    "{{ message.content or '' }}" \
    "{% if message.tool_calls %}{{ '\\n\\n' }}<｜DSML｜" outer ">\n" \
    "{% for call in message.tool_calls %}" \
        "{% set given = call.function.arguments %}" \
        "<｜DSML｜invoke name=\"{{ call.function.name }}\">\n" \
        "{% for key, value in (given | from_json if given is string else given).items() %}" \
            "<｜DSML｜parameter name=\"{{ key }}\" string=\"{{ (value is string) | tojson }}\">" \
            "{{ value if value is string else value | tojson }}</｜DSML｜parameter>\n" \
        "{% else %}{{ '\\n' }}{% endfor %}" \
        "</｜DSML｜invoke>\n" \
    "{% endfor %}</｜DSML｜" outer ">{% endif %}" \
    "<｜end▁of▁sentence｜>"

#define THOUGHT(kept) "{% if " kept " %}<think>{{ message.reasoning_content or '' }}{% endif %}</think>"
#define OPEN_THOUGHT "{{ '<think>' if thinks else '</think>' }}"

const char deepseek_v32_template[] =
    SETTINGS "{{ bos_token }}" SYSTEM_TEXT
    "{% if tools %}## Tools\n\n"
        "You have access to a set of tools you can use to answer the user's question.\n"
        "You can invoke functions by writing a \"<｜DSML｜function_calls>\" block like the following as part of "
        "your reply to the user:\n"
        EXAMPLE("function_calls", "FUNCTION_NAME")
        "String and scalar parameters should be specified as is without any escaping or quotes, while lists "
        "and objects should use JSON format. The \"string\" attribute should be set to \"true\" for string "
        "type parameters and \"false\" for other types (numbers, booleans, arrays, objects).\n\n"
        "If the thinking_mode is enabled, then after function results you should strongly consider "
        "outputting a thinking block. Here is an example:\n\n"
        "<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n\n"
        "<function_results>\n...\n</function_results>\n\n"
        "<think>...thinking about results</think>\n\n"
        "Here are the functions available in JSONSchema format:\n<functions>\n" SCHEMAS "</functions>\n"
    "{% endif %}"
    "{% for message in messages if message.role != 'system' %}"
        "{% set seen.question = loop.index if message.role in ['user', 'developer'] else seen.question %}"
    "{% endfor %}"
    "{% for message in messages if message.role != 'system' %}"
        "{% if message.role == 'assistant' %}"
            "{% if seen.role in ['user', 'developer', 'tool'] %}"
                "{{ '\\n\\n' if seen.role == 'tool' else '<｜Assistant｜>' }}"
                THOUGHT("thinks and loop.index > seen.question")
            "{% endif %}"
            ANSWER("function_calls")
        "{% elif message.role == 'tool' %}"
            "{{ '\\n\\n<function_results>' if seen.role != 'tool' }}\n<result>{{ message.content or '' }}</result>"
            "{{ '\\n</function_results>' if loop.last or loop.nextitem.role != 'tool' }}"
        "{% else %}<｜User｜>{{ message.content or '' }}{% endif %}"
        "{% set seen.role = message.role %}"
    "{% endfor %}"
    "{% if add_generation_prompt and seen.role != 'assistant' %}"
        "{{ '\\n\\n' if seen.role == 'tool' else '<｜Assistant｜>' }}" OPEN_THOUGHT
    "{% endif %}";

/* Tools' results count as the user's words, and a conversation with tools keeps all its thoughts. */
const char deepseek_v4_template[] =
    SETTINGS "{{ bos_token }}"
    "{% if thinks and reasoning_effort | default('') == 'max' %}"
        "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
        "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the "
        "root cause, rigorously stress-testing your logic against all potential paths, edge cases, and "
        "adversarial scenarios.\n"
        "Explicitly write out your entire deliberation process, documenting every intermediate step, "
        "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
        "unchecked.\n\n"
    "{% endif %}" SYSTEM_TEXT
    "{% if tools %}## Tools\n\n"
        "You have access to a set of tools to help answer the user's question. You can invoke tools by "
        "writing a \"<｜DSML｜tool_calls>\" block like the following:\n\n"
        EXAMPLE("tool_calls", "TOOL_NAME")
        "String parameters should be specified as is and set `string=\"true\"`. For all other types (numbers, "
        "booleans, arrays, objects), pass the value in JSON format and set `string=\"false\"`.\n\n"
        "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside "
        "<think>...</think> BEFORE any tool calls or final response.\n\n"
        "Otherwise, output directly after </think> with tool calls or final response.\n\n"
        "### Available Tool Schemas\n\n" SCHEMAS
        "{{ '\\n' }}You MUST strictly follow the above defined tool name and parameter schemas to invoke tool "
        "calls.\n"
    "{% endif %}"
    "{% set keeps_all = tools or not drop_thinking | default(true) "
        "or messages | selectattr('role', 'equalto', 'tool') | list %}"
    "{% for message in messages if message.role != 'system' %}"
        "{% set seen.question = seen.question if message.role == 'assistant' else loop.index %}"
    "{% endfor %}"
    "{% for message in messages if message.role != 'system' %}"
        "{% if message.role == 'assistant' %}"
            "<｜Assistant｜>" THOUGHT("thinks and (keeps_all or loop.index > seen.question)") ANSWER("tool_calls")
        "{% else %}"
            "{{ '<｜User｜>' if seen.role in ['', 'assistant'] else '\\n\\n' }}"
            "{{ '<tool_result>' if message.role == 'tool' }}{{ message.content or '' }}"
            "{{ '</tool_result>' if message.role == 'tool' }}"
        "{% endif %}"
        "{% set seen.role = message.role %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<｜Assistant｜>" OPEN_THOUGHT "{% endif %}";
// clang-format on
