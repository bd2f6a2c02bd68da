#include "chat/syntax.h"

const thinking_syntax thinking_syntaxes[] = {
    {{"<think>", "</think>"}, .open = {{"<think>", "\n<think>"}}, .close = {{"</think>"}}},
    {{"[THINK]", "[/THINK]"}, .open = {{"[THINK]"}}, .close = {{"[/THINK]"}}},
    {{"<|channel>", "<channel|>"},
     .open = {{"<|channel>thought"}},
     .close = {{"<channel|>"}},
     .reopens = true},
    {{"<|channel|>analysis", "analysis<|message|>"},
     .open = {{"<|channel|>analysis<|message|>"}},
     .close = {{"<|end|><|start|>assistant"}},
     .answer = {{"<|channel|>final<|message|>"}}},
    {{" to=self<|message|>", "to=self<|message|>"},
     .open = {{" to=self<|message|>"}},
     .close = {{"<|eom|><|start|>assistant"}},
     .answer = {{" to=user<|message|>", "<|message|>"}}},
    {.markers = {NULL}},
};

/* DeepSeek V3.2 and V4 differ in the name of the outer tag. Without arguments, both write an empty line. */
// clang-format off
#define DSML(outer)                                                \
    .open = {{"<｜DSML｜" outer ">"}},                             \
    .head = {{"\n<｜DSML｜invoke name=\""}},                       \
    .middle = {{"\">\n"}},                                         \
    .key = {{"<｜DSML｜parameter name=\""}},                       \
    .value = {{"\" string=\"true\">", "\" string=\"false\">"}},    \
    .typed_values = true,                                          \
    .value_end = {{"</｜DSML｜parameter>"}},                       \
    .member_end = {{"\n"}},                                        \
    .tail = {{"</｜DSML｜invoke>", "\n</｜DSML｜invoke>"}},        \
    .between = {{""}},                                             \
    .close = {{"\n</｜DSML｜" outer ">"}}
// clang-format on

const call_syntax call_syntaxes[] = {
    {
        "tagged JSON",
        .open = {{"<tool_call>"}},
        .head = {{"\n{\"name\": \"", "{\"name\": \""}},
        .middle = {{"\", \"arguments\": "}},
        .tail = {{"}\n</tool_call>", "}</tool_call>"}},
        .between = {{"\n<tool_call>"}},
        .close = {{"", "\n"}},
    },
    {
        /* Qwen3-Coder often leaves out the outer tags. */
        "XML parameters",
        .open = {{"<tool_call>\n<function=", "<function="}},
        .middle = {{">\n"}},
        .key = {{"<parameter="}},
        .value = {{">\n"}},
        .value_end = {{"\n</parameter>"}},
        .member_end = {{"\n"}},
        .tail = {{"</function>\n</tool_call>", "</function>"}},
        .between = {{"\n<tool_call>\n<function=", "\n<function="}},
        .close = {{"", "\n"}},
        .evidence = "<tool_call>",
    },
    {
        "XML keys and values",
        .open = {{"<tool_call>"}},
        .middle = {{"\n"}},
        .key = {{"<arg_key>"}},
        .value = {{"</arg_key>\n<arg_value>"}},
        .value_end = {{"</arg_value>"}},
        .member_end = {{"\n"}},
        .tail = {{"</tool_call>"}},
        .between = {{"\n<tool_call>"}},
        .close = {{"", "\n"}},
    },
    {
        "XML keys and values on one line",
        .open = {{"<tool_call>"}},
        .key = {{"<arg_key>"}},
        .value = {{"</arg_key><arg_value>"}},
        .value_end = {{"</arg_value>"}},
        .tail = {{"</tool_call>"}},
        .between = {{"<tool_call>"}},
    },
    {
        "bare JSON",
        .open = {{"{\"name\": \"", "{\"type\": \"function\", \"name\": \"", "<|python_tag|>{\"name\": \"",
                  "<|python_tag|>{\"type\": \"function\", \"name\": \""}},
        .middle = {{"\", \"parameters\": ", "\", \"arguments\": "}},
        .tail = {{"}"}},
        .evidence = "\"parameters\": {\"city\"",
        .starts_answer = true,
    },
    {
        "JSON list",
        .open = {{"[TOOL_CALLS][", "[TOOL_CALLS] ["}},
        .head = {{"{\"name\": \""}},
        .middle = {{"\", \"arguments\": "}},
        .tail = {{"}", ", \"id\": \"#########\"}"}},
        .between = {{", "}},
        .close = {{"]"}},
        .short_ids = true,
    },
    {
        "name and JSON",
        .open = {{"[TOOL_CALLS]"}},
        .middle = {{"[ARGS]", "[CALL_ID]#########[ARGS]"}},
        .between = {{"[TOOL_CALLS]"}},
        .short_ids = true,
    },
    {
        "bare keys",
        .open = {{"<|tool_call>"}},
        .head = {{"call:"}},
        .quote = {{"<|\"|>"}},
        .tail = {{"<tool_call|>"}},
        .between = {{"<|tool_call>", "<|channel>thought\n<channel|><|tool_call>"}},
        .close = {{"", "<|channel>thought\n<channel|>", "<|channel>thought<channel|>"}},
    },
    {
        "channels",
        .open = {{"<|channel|>commentary to=functions.", " to=functions."}},
        .middle = {{" <|constrain|>json<|message|>", "<|channel|>commentary json<|message|>",
                    " json<|message|>", "<|message|>"}},
        .starts_answer = true,
    },
    {
        "recipients",
        .open = {{"<|eom|><|start|>assistant to=", " to="}},
        .repeat = {{"<|message|><atem:function_calls>\n<atem:invoke name=\""}},
        .middle = {{"\">\n"}},
        .key = {{"<atem:parameter name=\""}},
        .value = {{"\">"}},
        .value_end = {{"</atem:parameter>"}},
        .member_end = {{"\n"}},
        .tail = {{"</atem:invoke>\n</atem:function_calls>"}},
        .between = {{"<|eom|><|start|>assistant to="}},
    },
    {
        "XML invocations",
        .open = {{"<minimax:tool_call>", "\n<minimax:tool_call>"}},
        .head = {{"\n<invoke name=\""}},
        .middle = {{"\">\n"}},
        .key = {{"<parameter name=\""}},
        .value = {{"\">"}},
        .value_end = {{"</parameter>"}},
        .member_end = {{"\n"}},
        .tail = {{"</invoke>"}},
        .between = {{""}},
        .close = {{"\n</minimax:tool_call>"}},
    },
    {"DSML", DSML("tool_calls")},
    {"DSML function calls", DSML("function_calls")},
    {
        "separated JSON",
        .open = {{"<｜tool▁calls▁begin｜>"}},
        .head = {{"<｜tool▁call▁begin｜>"}},
        .middle = {{"<｜tool▁sep｜>"}},
        .tail = {{"<｜tool▁call▁end｜>"}},
        .between = {{""}},
        .close = {{"<｜tool▁calls▁end｜>"}},
        .in_messages = true,
    },
    {
        "fenced JSON",
        .open = {{"<｜tool▁calls▁begin｜>"}},
        .head = {{"<｜tool▁call▁begin｜>function<｜tool▁sep｜>"}},
        .middle = {{"\n```json\n"}},
        .tail = {{"\n```<｜tool▁call▁end｜>"}},
        .between = {{"\n"}},
        .close = {{"<｜tool▁calls▁end｜>"}},
        .in_messages = true,
    },
    {
        "numbered JSON",
        .open = {{"<|tool_calls_section_begin|>"}},
        .head = {{"<|tool_call_begin|>functions."}},
        .middle = {{":#<|tool_call_argument_begin|>", ":##<|tool_call_argument_begin|>",
                    ":###<|tool_call_argument_begin|>", ":####<|tool_call_argument_begin|>"}},
        .tail = {{"<|tool_call_end|>"}},
        .between = {{""}},
        .close = {{"<|tool_calls_section_end|>"}},
        .named_ids = true,
    },
    {0},
};
