"""Playing a reply through the grammar and the parser, without a model."""

import json
import re
import shutil

from support import tool

MARKERS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"),
    *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>", "<|eom|>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", "｜DSML｜", "<｜tool▁sep｜>"),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
]
END_OF_TURN = (
    r"<\|im_end\|>|<\|eot_id\|>|<\|observation\|>|<\|call\|>|<\|tool_response>|</s>|<\|end_of_text\|>"
    r"|<\|eot\|>|\[e~\[|<｜end▁of▁sentence｜>"
)

# The templates whose syntax is supported: whether each writes parallel calls, and the thinking before them.
NATIVE = {
    "GLM-4.6": (True, True),
    "GLM-4.7-Flash": (True, True),
    "MiniMax-M2": (True, True),
    "Mistral-Small-3.2-24B-Instruct-2506": (True, False),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (True, True),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (True, False),
    "Qwen-Qwen2.5-7B-Instruct": (True, False),
    "Qwen-Qwen3-0.6B": (True, True),
    "Qwen3-Coder": (True, False),
    "Qwen3.5-4B": (True, True),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": (True, False),
    "deepseek-ai-DeepSeek-V3.1": (True, False),
    "deepseek-ai-DeepSeek-V4": (True, True),
    "google-gemma-4-31B-it": (True, True),
    "ibm-granite-granite-4.0": (True, False),
    "meta-llama-Llama-3.1-8B-Instruct": (False, False),
    "meta-llama-Llama-3.2-3B-Instruct": (False, False),
    "mistralai-Ministral-3-14B-Reasoning-2512": (True, False),
    "mistralai-Mistral-Nemo-Instruct-2407": (True, False),
    "muse-glimmer": (True, True),
    "openai-gpt-oss-120b": (False, True),
}


def reply_in(turn, opening):
    """What the model writes of a rendered turn. DeepSeek R1 opens a thought that its history leaves out."""
    opening = opening if turn.startswith(opening) else opening.removesuffix("<think>\n")
    assert turn.startswith(opening)
    return re.split(END_OF_TURN, turn.removeprefix(opening))[0]


def make_vocabulary(chat_folder, folder, control):
    """The tiny model's tokenizer with every syntax's markers, as control tokens or as text."""
    shutil.copy(chat_folder / "tokenizer_config.json", folder)
    tokenizer = json.loads((chat_folder / "tokenizer.json").read_text())
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [
        {**last, "id": index, "content": text, "special": control}
        for index, text in enumerate(MARKERS, last["id"] + 1)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def play_all(vocabulary, template, cases):
    """See tests/tools/parse_reply.c. Checks that streaming changes nothing, and parses arguments."""
    lines = tool(
        "parse_reply", vocabulary, template, input="".join(json.dumps(case) + "\n" for case in cases)
    )
    results = [json.loads(line) for line in lines.stdout.split("\n")[:-1]]
    for result in results:
        assert result.get("parts") == result.get("streamed")
        for part in result.get("parts", []):
            part[1] = part[1] if part[0] in ("text", "reasoning") else json.loads(part[1])
    assert len(results) == len(cases)
    return results
