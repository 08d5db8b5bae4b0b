"""GPT-2 in plain NumPy. The whole generation loop is one program, which is saved with its weights.

    pip install '.[gpt2]'
    python examples/gpt2.py "The meaning of life is"      # downloads distilgpt2, and writes gpt2.tsp

After that, `tostatic_runtime.load("gpt2.tsp")(prompt_tokens, 40)` generates without this file.
"""

import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tostatic as ts

MODEL = "distilbert/distilgpt2"
SPEC = [ts.InputSpec([None], "int64"), ts.InputSpec([], "int64")]


@dataclass
class GPT2:
    weights: dict  # by their names in the checkpoint
    layers: int
    heads: int
    end_token: int

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        centred = x - x.mean(axis=-1, keepdims=True)
        scaled = centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attend(self, name, x, keys, values, start):
        """Writes the keys and values of `x`, whose first row is at position `start`, into the cache."""
        count, width = x.shape
        end = start + count
        q, k, v = (
            self.linear(f"{name}.c_attn", x).reshape(count, 3, self.heads, width // self.heads).transpose(1, 2, 0, 3)
        )
        keys[:, start:end] = k
        values[:, start:end] = v
        scores = q @ keys[:, :end].mT / math.sqrt(width // self.heads)
        scores = np.where(np.arange(end) <= start + np.arange(count)[:, None], scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ values[:, :end]
        return self.linear(f"{name}.c_proj", mixed.transpose(1, 0, 2).reshape(count, width))

    def feed_forward(self, name, x):
        x = self.linear(f"{name}.c_fc", x)
        gelu = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return self.linear(f"{name}.c_proj", gelu)

    def next_token(self, tokens, start, cache):
        embedding = self.weights["wte.weight"]
        x = embedding[tokens] + self.weights["wpe.weight"][start + np.arange(len(tokens))]
        for layer, (keys, values) in enumerate(cache):
            x = x + self.attend(f"h.{layer}.attn", self.norm(f"h.{layer}.ln_1", x), keys, values, start)
            x = x + self.feed_forward(f"h.{layer}.mlp", self.norm(f"h.{layer}.ln_2", x))
        return np.argmax(embedding @ self.norm("ln_f", x[-1]))

    def generate(self, prompt, most):
        """Up to `most` greedy tokens that follow `prompt`, stopping after the end token."""
        context, width = self.weights["wpe.weight"].shape
        if len(prompt) == 0 or most < 1 or len(prompt) + most > context:
            raise ValueError(f"a prompt and at least one new token must fit in {context} positions")
        shape = self.heads, len(prompt) + most, width // self.heads
        cache = [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in range(self.layers)]
        tokens = [self.next_token(prompt, 0, cache)]
        while len(tokens) < most and tokens[-1] != self.end_token:
            tokens.append(self.next_token(np.array([tokens[-1]]), len(prompt) + len(tokens) - 1, cache))
        return np.array(tokens)


def download():
    """The model and its tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    checkpoint = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in checkpoint.items()}
    model = GPT2(weights, config["n_layer"], config["n_head"], config["eos_token_id"])
    return model, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def main(text="The meaning of life is", path="gpt2.tsp"):
    model, tokenizer = download()
    ts.save(model.generate, path, input_spec=SPEC)
    generate, prompt = ts.load(path), np.array(tokenizer.encode(text).ids)
    generate(prompt, 1)  # the first call compiles
    start = time.perf_counter()
    tokens = generate(prompt, 40)
    seconds = time.perf_counter() - start
    print(text + tokenizer.decode(tokens.tolist()))
    print(f"[{len(tokens) / seconds:.0f} tokens a second, from {path}]")


if __name__ == "__main__":
    main(*sys.argv[1:])
