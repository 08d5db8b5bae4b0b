"""Greedy generation with distilgpt2: the saved program against `transformers` on torch.

    python -m benchmarks.gpt2

Each runs in a process of its own, on all the cores. Ours imports only `tostatic_runtime`.
On two cores of an AMD EPYC it makes 99 to 111 tokens a second against 35 to 36, at least 2.8x, and the same tokens.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

PROMPTS = [
    "Hello",
    "The meaning of life is",
    "In a shocking finding, scientists discovered a herd of unicorns living in a remote, previously unexplored "
    "valley in the Andes Mountains. Even more surprising to the researchers was the fact that",
]
NEW_TOKENS, REPEATS = 40, 3


def saved_program(path):
    import tostatic_runtime

    generate = tostatic_runtime.load(path)
    assert "tostatic" not in sys.modules
    return lambda prompt: generate(np.array(prompt), NEW_TOKENS).tolist()


def transformers_model(name):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(os.cpu_count())
    model = AutoModelForCausalLM.from_pretrained(name).eval()

    @torch.inference_mode()
    def generate(prompt):
        given = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(given), "pad_token_id": model.config.eos_token_id}
        return model.generate(given, max_new_tokens=NEW_TOKENS, do_sample=False, **options)[0, len(prompt) :].tolist()

    return generate


def measure(contender, source, prompts):
    start = time.perf_counter()
    generate = globals()[contender](source)
    generate(prompts[0])
    first_call, results = time.perf_counter() - start, []
    for prompt in prompts:
        rates = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            tokens = generate(prompt)
            rates.append(len(tokens) / (time.perf_counter() - start))
        results.append((tokens, statistics.median(rates)))
    return first_call, results


def in_new_process(contender, source, prompts):
    command = [sys.executable, "-m", "benchmarks.gpt2", json.dumps([contender.__name__, source, prompts])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def main():
    import tostatic as ts
    from examples import gpt2

    model, tokenizer = gpt2.download()
    prompts = [tokenizer.encode(text).ids for text in PROMPTS]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "gpt2.tsp")
        ts.save(model.generate, path, input_spec=gpt2.SPEC)
        our_start, ours = in_new_process(saved_program, path, prompts)
    their_start, theirs = in_new_process(transformers_model, gpt2.MODEL, prompts)
    print("| Prompt tokens | New tokens | tostatic, tokens/s | transformers, tokens/s | Ratio | Same tokens |")
    print("|---|---|---|---|---|---|")
    for prompt, (tokens, rate), (expected, their_rate) in zip(prompts, ours, theirs, strict=True):
        cells = len(prompt), len(tokens), f"{rate:.1f}", f"{their_rate:.1f}", f"{rate / their_rate:.2f}x"
        print("|", " | ".join(map(str, cells)), "|", "yes" if tokens == expected else "no", "|")
    print(f"\nFrom the import to the end of the first generation: {our_start:.1f} s against {their_start:.1f} s")
    return int([tokens for tokens, _ in ours] != [tokens for tokens, _ in theirs])


if __name__ == "__main__":
    sys.exit(print(json.dumps(measure(*json.loads(sys.argv[1])))) if sys.argv[1:] else main())
