"""Small models to convert, and reading the results with the gguf package."""

import json
import shutil
import struct
import sys

import gguf
import numpy as np
from safetensors.numpy import save_file
from support import ROOT, ingot

sys.path.insert(0, str(ROOT / "bench"))
import make_model  # noqa: E402

QUANTS = [
    "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k_s", "q3_k_m", "q3_k_l",
    "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "iq4_nl", "iq4_xs", "tq1_0", "tq2_0", "mxfp4_moe",
]  # fmt: skip
# llama-quantize takes up to ten seconds to prepare their codebooks.
CODEBOOK_QUANTS = [
    "iq1_s",
    "iq1_m",
    "iq2_xxs",
    "iq2_xs",
    "iq2_s",
    "iq2_m",
    "iq3_xxs",
    "iq3_xs",
    "iq3_s",
    "iq3_m",
]

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
}


def bf16_folder(path, **config):
    return make_model.make_model(path, "smollm2-135m", **{**SMALL, **config})


def f32_folder(path, **config):
    """Returns the weights too, to be changed and saved again with save_weights()."""
    bf16_folder(path, **config)
    rng = np.random.default_rng(1)
    shapes = make_model.tensor_shapes(json.loads((path / "config.json").read_text()))
    weights = {name: rng.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}
    save_weights(path, weights)
    return weights


def save_weights(folder, weights):
    save_file(weights, folder / "model.safetensors")


def save_shards(folder, weights, count):
    (folder / "model.safetensors").unlink()
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    weight_map = {name: files[index % count] for index, name in enumerate(weights)}
    for file in files:
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [folder / file for file in files]


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def convert(model, out, quant, *options, **run_options):
    ingot("convert", model, "-q", quant, "-o", out, *options, **run_options)
    return out


def stored_tensors(*paths):
    """Each tensor's type, shape and bytes."""
    return {
        t.name: (t.tensor_type.name, t.shape.tolist(), t.data.tobytes())
        for path in paths
        for t in gguf.GGUFReader(path).tensors
    }


def assert_same_tensors(ours, theirs):
    assert ours
    assert {name: t[:2] for name, t in ours.items()} == {name: t[:2] for name, t in theirs.items()}
    assert [name for name in ours if ours[name] != theirs[name]] == []


def tensor_values(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def finish_gguf(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_importance(model):
    """Sums and counts for each matrix in a GGUF's layers. One expert has seen no input."""
    rng = np.random.default_rng(2)
    entries = {}
    for t in gguf.GGUFReader(model).tensors:
        if t.name.startswith("blk.") and len(t.shape) > 1:
            experts = int(np.prod(t.shape[2:]))
            counts = rng.integers(50, 500, (experts, 1)).astype(np.float32)
            counts[1:2] = 0
            entries[t.name] = (
                counts * rng.lognormal(0, 1.5, (experts, t.shape[0])).astype(np.float32),
                counts,
            )
    return entries


def save_imatrix(path, entries):
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["/some/folder/text.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 128)
    parts = {".in_sum2": 0, ".counts": 1}
    finish_gguf(
        writer, {name + end: entry[at] for name, entry in entries.items() for end, at in parts.items()}
    )
    return path


def save_dat(path, entries):
    data = struct.pack("<i", len(entries))
    for name, (sums, _) in entries.items():
        data += (
            struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 7, sums.size) + sums.tobytes()
        )
    path.write_bytes(data + struct.pack("<ii", 3, 4) + b"text")
    return path


def hand_made_adapter(path, module, rows, columns, **settings):
    """Adds 2 to every weight of one matrix."""
    path.mkdir()
    (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 2, **settings}))
    factors = {"A": np.ones((2, columns), np.float32), "B": np.ones((rows, 2), np.float32)}
    tensors = {f"base_model.model.{module}.lora_{side}.weight": values for side, values in factors.items()}
    save_file(tensors, path / "adapter_model.safetensors")
    return path


def supplied_template(source, scratch):
    """The file of the chat template that a conversion gives this checkpoint once it has none."""
    folder, path = shutil.copytree(source, scratch / "bare"), scratch / "supplied.jinja"
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    path.write_text(metadata(convert(folder, scratch / "bare.gguf", "f32"))["tokenizer.chat_template"])
    assert ingot("template", folder, "--source").stdout.strip() == path.read_text()
    return path
