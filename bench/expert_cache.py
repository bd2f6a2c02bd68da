"""Replays a trained mixture's routing on real text against rules for the GPU's expert cache.

python bench/expert_cache.py ibm-granite/granite-3.1-1b-a400m-instruct prose.txt code.txt

The texts follow each other as requests would, and every token counts as a decode step. A miss costs one
reading of an expert from host memory, and so does a fill, so the best rule has the least sum of the two.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SHARES = (0.25, 0.5, 0.75)
# The half-life of a use in tokens, and the uses by which a newcomer must lead. The first is LRU.
RULES = [(1, 0.0), (8, 1.0), (8, 2.0), (16, 2.0), (32, 2.0), (32, 4.0), (64, 4.0), (128, 4.0), (512, 8.0)]


def record_routing(name: str, texts: list[Path], tokens: int) -> NDArray[np.bool_]:
    """Whether each token uses each expert of each layer."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype="float32")
    experts, used = model.config.num_local_experts, model.config.num_experts_per_tok
    layers: list[torch.Tensor] = []

    def record(router: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        weight = next(router.parameters())
        chosen = (inputs[0].flatten(0, -2) @ weight.T).topk(used).indices
        layers.append(torch.nn.functional.one_hot(chosen, experts).any(1))

    for path, module in model.named_modules():
        if path.endswith(".router"):
            module.register_forward_pre_hook(record)
    traces = []
    for text in texts:
        with torch.no_grad():
            model(torch.tensor([tokenizer(text.read_text()[: 16 * tokens]).input_ids[:tokens]]))
        traces.append(torch.stack(layers, 1).numpy())
        layers.clear()
    return np.concatenate(traces)


def replay(trace: NDArray[np.bool_], slots: int, half_life: int, lead: float) -> tuple[float, float]:
    """Misses and fills, as shares of all uses. A fill takes its slot at once and serves a step later."""
    scores = np.zeros(trace.shape[1:])
    held = np.broadcast_to(np.arange(trace.shape[2]) < slots, scores.shape).copy()
    ready, layers = held.copy(), np.arange(trace.shape[1])
    misses = fills = 0
    for uses in trace:
        misses += int((uses & ~ready).sum())
        scores = scores * 0.5 ** (1 / half_life) + uses
        ready = held.copy()
        while True:
            best, worst = np.where(held, -1, scores).argmax(1), np.where(held, scores, np.inf).argmin(1)
            swaps = scores[layers, best] > scores[layers, worst] + lead
            if not swaps.any():
                break
            held[swaps, best[swaps]], held[swaps, worst[swaps]] = True, False
            fills += int(swaps.sum())
        ready &= held
    return misses / int(trace.sum()), fills / int(trace.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=768, help="of each text")
    args = parser.parse_args()
    trace = record_routing(args.model, args.texts, args.tokens)
    print(f"{'misses + fills, with the cache at':34}" + "".join(f"{share:>16.0%}" for share in SHARES))
    for half_life, lead in [(1, np.inf), *RULES]:
        name = "never filled" if lead == np.inf else f"half-life {half_life}, lead {lead:g}"
        costs = [replay(trace, round(share * trace.shape[2]), half_life, lead) for share in SHARES]
        print(f"{name:34}" + "".join(f"{misses:>8.1%} +{fills:>6.1%}" for misses, fills in costs))


if __name__ == "__main__":
    main()
