"""scripts/check_layers.py, on a folder with the real families and one more file."""

import runpy
import shutil

import pytest
from support import ROOT

violations = runpy.run_path(str(ROOT / "scripts" / "check_layers.py"))["violations"]


def check(root, name, text):
    shutil.copytree(ROOT / "src" / "model" / "families", root / "model" / "families")
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text + "\n")
    return violations(root)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("base/a.c", '#include "model/model.h"', "base may not include from model"),
        ("extras/a.c", "", "extras has no place"),
        ("model/a.c", '#include "backend/cpu/kernels.h"', "only backend may include"),
        ("cli/a.h", '#  include "backend/cuda/module/state.h"', "only backend may include"),
        ("eval/a.c", '#include "backend/vulkan/device.h"', "only backend may include"),
        ("convert/a.c", '#include "model/families/decoder.h"', "only model may include"),
        ("convert/a.c", 'bool b = strcmp(name, "qwen3moe") == 0;', "family qwen"),
        ("convert/a.c", 'const char *key = "llama.block_count";', "family llama"),
        ("engine/a.c", "bool is_gemma4;", "family gemma"),
        ("backend/cuda/a.cu", "enum { PHI3_WINDOW };", "family PHI3"),
        ("chat/a.c", 'const char *a = "/*", *b = "GPT-2", *c = "*/";', "family GPT-2"),
        ("server/a.c", "extern const family bert_family;", "family bert"),
    ],
)
def test_a_fault_is_found(name, text, words, tmp_path):
    [found] = check(tmp_path, name, text)
    assert name in found and words in found


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("model/a.c", '#include "backend/backend.h"\nbool is_qwen;'),
        ("backend/devices.c", '#include "backend/cpu/cpu_backend.h"'),
        ("server/a.c", '#include "model/vision/tower.h"'),
        ("convert/a.c", '/* As Gemma does.\n#include "cli/a.h" */ const char *a = "llama.cpp", *b = "gptq";'),
        ("calibrate/a.c", "float phi, hilbert;"),
        ("tokenizer/keys.h", '#define MODEL_WORDPIECE "bert"'),
    ],
)
def test_what_is_allowed_passes(name, text, tmp_path):
    assert check(tmp_path, name, text) == []
