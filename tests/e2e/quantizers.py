"""Checkpoints as quantizing libraries publish them.

A form has a quantization_config, and a function from one [outputs, inputs] matrix to its stored tensors, by
the ending of their names, and to the f32 values that those stand for."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from convert_support import edit_json
from safetensors.torch import load_file, save_file

PROJECTIONS = r"(_proj|_proj_qkvz?|_proj_z|\.w[123]|\.c_attn|\.c_fc)\.weight$"


@dataclass
class Form:
    settings: dict
    pack: Callable


def optional_module(name, package):
    return pytest.importorskip(name, reason=f"opt-in: {package} is not installed", exc_type=ImportError)


def compressed(preset, scale_dtype=torch.bfloat16, **changes):
    """One of compressed-tensors' preset schemes, packed and unpacked by that library."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = QuantizationArgs(**{**scheme.weights.model_dump(exclude={"zp_dtype"}), **changes})
    name = infer_module_format(torch.nn.Linear, scheme).value

    def pack(weight):
        whole = args.strategy == "tensor"
        height, width = args.block_structure or (
            len(weight) if whole else 1,
            args.group_size or weight.shape[1],
        )
        ends = [
            torch.nn.functional.max_pool2d(w[None], (height, width), ceil_mode=True)[0]
            for w in (-weight, weight)
        ]
        low, high = (-ends[0]).to(scale_dtype), ends[1].to(scale_dtype)
        overall = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(*(x.flatten() if whole else x for x in (low, high)), args, overall)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        state |= {} if overall is None else {"weight_global_scale": overall}
        stored = BaseCompressor.get_value_from_registry(name).compress(state, scheme)
        return stored, fake_quantize(weight, scale.float(), zero, args, global_scale=overall)

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return Form({"quant_method": "compressed-tensors", "format": name, "config_groups": groups}, pack)


def round_in_groups(weight, bits, size, symmetric, act_order=False):
    """Codes, f16 scales, zero points, each column's group, and the values."""
    groups = torch.arange(weight.shape[1]) // size
    if act_order:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    most = 2**bits - 1
    scales = torch.stack([2 * part.abs().amax(1) / most for part in parts], 1).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(most + 1, scales.shape)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, most)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def words(codes, bits):
    """Each row as a stream of bits, which is how GPTQ and AWQ pack too."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def gptq(bits, size=32, symmetric=False, act_order=False, version="gptq", **settings):
    def pack(weight):
        codes, scales, zeros, groups, values = round_in_groups(weight, bits, size, symmetric, act_order)
        qzeros = words(zeros.T, bits)
        if version == "gptq":
            qzeros = words((zeros.T - 1) % 8, 3) if bits == 3 else qzeros - (2**32 - 1) // (2**bits - 1)
        return {
            "qweight": words(codes, bits).T,
            "qzeros": qzeros,
            "scales": scales.T,
            "g_idx": groups,
        }, values

    return Form(
        settings or {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": version},
        pack,
    )


def awq(size=32):
    def pack_outputs(codes):
        return words(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

    def pack(weight):
        codes, scales, zeros, _, values = round_in_groups(weight, 4, size, False)
        return {"qweight": pack_outputs(codes), "qzeros": pack_outputs(zeros), "scales": scales.T}, values

    return Form({"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, pack)


def modelopt_nvfp4():
    """compressed-tensors' NVFP4 under ModelOpt's names, with its overall scale turned over."""
    theirs = compressed("NVFP4A16")

    def pack(weight):
        stored, values = theirs.pack(weight)
        overall = 1 / stored["weight_global_scale"][0]
        parts = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
        return parts | {"weight_scale_2": overall, "input_scale": torch.tensor(0.5)}, values

    return Form({"quant_method": "modelopt", "quant_algo": "NVFP4"}, pack)


def linear_of(values):
    linear = torch.nn.Linear(*reversed(values.shape), bias=False)
    linear.weight.data = values
    return linear


def by_gptqmodel(bits, version="gptq", **options):
    layers = optional_module("gptqmodel.nn_modules.qlinear.torch", "gptqmodel")
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(weight):
        _, scales, zeros, groups, values = round_in_groups(weight, bits, 32, **options)
        rows, columns = weight.shape
        layer = layers.TorchLinear(bits, 32, sym=False, desc_act=True, in_features=columns, out_features=rows)
        layer.pack_original(linear_of(values), scales.float(), zeros.float(), groups)
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, layer)
        return layer.state_dict(), values

    return Form(gptq(bits, version=version).settings, pack)


def by_autoawq():
    layers = optional_module("awq.modules.linear.gemm", "autoawq")

    def pack(weight):
        _, scales, zeros, _, values = round_in_groups(weight, 4, 64, False)
        layer = layers.WQLinear_GEMM.from_linear(
            linear_of(values), 4, 64, scales=scales.T.float(), zeros=zeros.T
        )
        return layer.state_dict(), values

    return Form(awq(64).settings, pack)


def by_modelopt(name):
    vars(torch.jit).setdefault(
        "script", lambda function: function
    )  # ModelOpt 0.49 is older than this PyTorch
    tensors = optional_module("modelopt.torch.quantization.qtensor", "nvidia-modelopt")

    def pack_nvfp4(weight):
        codes, scale, overall = tensors.NVFP4QTensor.quantize(weight, 16)
        values = codes.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
        return {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": overall}, values

    def pack_mxfp4(weight):
        codes, scale = tensors.MXFP4QTensor.quantize(weight, 32)
        values = codes.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})
        return {"weight": codes._quantized_data, "weight_scale": scale.reshape(len(weight), -1)}, values

    return Form(
        {"quant_method": "modelopt", "quant_algo": name}, pack_nvfp4 if name == "NVFP4" else pack_mxfp4
    )


def number_experts(weights):
    """Quantizers give each expert tensors of its own."""
    for name in [name for name in weights if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        stem, part = name.rsplit(".", 1)
        for number, matrix in enumerate(weights.pop(name)):
            names = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
            for module, half in zip(names, matrix.chunk(len(names)), strict=True):
                weights[f"{stem}.{number}.{module}.weight"] = half
    return weights


def save_copy(source, folder, weights, **config):
    shutil.copytree(source, folder)
    owned = {
        name: values.detach().clone(memory_format=torch.contiguous_format) for name, values in weights.items()
    }
    save_file(owned, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def quantize_folder(source, scratch, form, modules=PROJECTIONS, transposed=False):
    """A quantized copy of a model, and a copy that holds the same values as f32."""
    torch.manual_seed(0)
    plain = number_experts(load_file(source / "model.safetensors"))
    stored = dict(plain)
    for name in [name for name in plain if re.search(modules, name)]:
        weight = stored.pop(name).float()
        parts, values = form.pack((weight.T if transposed else weight).contiguous())
        stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
        plain[name] = values.T if transposed else values
    packed = save_copy(source, scratch / "packed", stored, quantization_config=form.settings)
    return packed, save_copy(source, scratch / "plain", plain)
