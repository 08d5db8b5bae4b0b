"""The GPT-2 example, on a tiny model with random weights."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tostatic as ts
import tostatic_runtime

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2.py"))
WIDTH, WORDS, CONTEXT, LAYERS, HEADS, END = 16, 12, 32, 2, 2, 0
PROMPTS = [np.random.default_rng(n).integers(WORDS, size=n) for n in (1, 2, 5, 11, 20)]


@pytest.fixture(scope="module")
def model():
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (CONTEXT, WIDTH), "ln_f.weight": WIDTH, "ln_f.bias": WIDTH}
    parts = {
        "ln_1": [1],
        "ln_2": [1],
        "attn.c_attn": [1, 3],
        "attn.c_proj": [1, 1],
        "mlp.c_fc": [1, 4],
        "mlp.c_proj": [4, 1],
    }
    for layer in range(LAYERS):
        for name, factors in parts.items():
            shapes[f"h.{layer}.{name}.weight"] = [factor * WIDTH for factor in factors]
            shapes[f"h.{layer}.{name}.bias"] = factors[-1] * WIDTH
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(0, 0.02 if "bias" in name else 0.3, shape).astype("f4") for name, shape in shapes.items()
    }
    return EXAMPLE["GPT2"](weights, LAYERS, HEADS, END)


def test_one_saved_program_serves_every_prompt(model, path):
    ts.save(model.generate, path, EXAMPLE["SPEC"])
    generate = tostatic_runtime.load(path)
    found = [generate(prompt, 12).tolist() for prompt in PROMPTS]
    assert found == [model.generate(prompt, 12).tolist() for prompt in PROMPTS]
    assert len(generate.programs) == 2, "for a count that is Python's, and one that is NumPy's"
    assert {len(tokens) == 12 for tokens in found} == {True, False}, "some must stop at the end token, and some not"
    with pytest.raises(ValueError, match="32 positions"):
        generate(PROMPTS[-1], 13)


def test_the_cache_changes_no_token(model):
    tokens = model.generate(PROMPTS[2], 8)
    assert [model.generate(np.append(PROMPTS[2], tokens[:k]), 1)[0] for k in range(len(tokens))] == list(tokens)
