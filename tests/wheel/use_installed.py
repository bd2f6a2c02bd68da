"""What a new user does with an installed ingot. scripts/check_wheel.sh runs it in a bare root, so it has only
the standard library: use_installed.py FOLDER"""

import json
import os
import re
import subprocess
import sys
import urllib.request

import ingot

CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = (
    "An ingot is metal that was cast into a shape that suits further work, such as rolling or forging. " * 4
)

os.chdir(sys.argv[1])
subprocess.run(["ingot", "convert", CHAT, "-q", "q8_0", "-o", "chat.gguf"], check=True)

command = ["ingot", "serve", "chat.gguf", "--port", "0", "-t", "1", "-c", "512"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(found[1] for line in server.stderr if (found := re.search(r"listening on (\S+)", line)))
        body = json.dumps({"messages": QUESTION, "temperature": 0, "max_tokens": 12}).encode()
        with urllib.request.urlopen(f"{url}/v1/chat/completions", body) as response:
            served = json.load(response)["choices"][0]["message"]["content"]
    finally:
        server.terminate()
assert "Paris" in served and server.returncode == 0, served
print("served:", served)

with ingot.Model("chat.gguf", threads=1, context=512) as model:
    assert (
        "".join(piece.text for piece in model.chat(QUESTION, stream=True, temperature=0, max_tokens=12))
        == served
    )

# This download is the library's, and the one above was the program's.
with ingot.Model(EMBEDDER, threads=1) as model:
    metal, steel, train = model.embed(
        ["Molten metal is cast.", "Steel is poured into a mould.", "The train is late."]
    )
near, far = (sum(a * b for a, b in zip(metal, other, strict=True)) for other in (steel, train))
assert near > far + 0.2
print(f"embedded: similarities of {near:.2f} and {far:.2f}")

with ingot.Model("cross-encoder/ms-marco-MiniLM-L6-v2", threads=1) as model:
    assert [index for index, _ in model.rerank("What is an ingot?", ["The train is late.", TEXT])] == [1, 0]

with open("text.txt", "w") as file:
    file.write(TEXT * 2)
source = ingot.convert("tiny-q8_0.gguf", "tiny-f32.gguf", quant="f32", allow_requantize=True).path
teacher = ingot.make_teacher(source, "tiny.teacher", tokens=64, length=32, threads=1)
calibrated = ingot.convert(source, "tiny.gguf", quant="q4_0", calibrate=True, corpus="text.txt", threads=1)
measured = ingot.evaluate(calibrated.path, teacher, threads=1)
assert "calibration" in calibrated.report and 0 < measured.kl_mean < 1
print(f"calibrated with OpenBLAS: a KL of {measured.kl_mean:.5f}")
