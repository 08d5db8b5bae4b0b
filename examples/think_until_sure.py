"""A digit classifier that thinks until it is sure, in plain NumPy.

Each image is looked at again and again, for as long as the model's best guess is unsure. The number of steps depends
on the data, and the gradient flows back through exactly the steps that were taken.
"""

import time

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tostatic as ts

HIDDEN, MOST_STEPS, SURE = 64, 12, 0.95
EPOCHS, BATCH, LEARNING_RATE = 25, 16, 0.3


def log_softmax(logits):
    shifted = logits - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis=-1, keepdims=True))


def think(weights, image):
    """The log-probabilities of the ten digits after each step of thought."""
    seen = image @ weights["see"] + weights["bias"]
    states = [np.tanh(seen)]
    while len(states) < MOST_STEPS and np.max(log_softmax(states[-1] @ weights["answer"])) < np.log(SURE):
        states.append(np.tanh(seen + states[-1] @ weights["think"]))
    return log_softmax(np.stack(states) @ weights["answer"])


def loss(weights, images, labels):
    total = 0.0
    for image, label in zip(images, labels, strict=True):
        guesses = think(weights, image)[:, label]
        total = total - 0.5 * (guesses[-1] + np.mean(guesses))
    return total / len(images)


@ts.to_static
def classify(weights, images):
    """For each image, the last guess and the number of steps that it took."""
    digits, steps = [], []
    for image in images:
        thoughts = think(weights, image)
        digits.append(np.argmax(thoughts[-1]))
        steps.append(len(thoughts))
    return np.array(digits), np.array(steps)


def seconds_per_call(fn, *args):
    times = []
    for _ in range(20):
        start = time.perf_counter()
        fn(*args)
        times.append(time.perf_counter() - start)
    return np.median(times)


def main():
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 16 - 0.3, labels, test_size=0.25, random_state=0, stratify=labels)
    train_images, test_images, train_labels, test_labels = split

    rng = np.random.default_rng(0)
    shapes = {"see": (64, HIDDEN), "bias": (HIDDEN,), "think": (HIDDEN, HIDDEN), "answer": (HIDDEN, 10)}
    weights = {name: rng.normal(size=shape) / np.sqrt(HIDDEN) for name, shape in shapes.items()}

    eager_step = ts.value_and_grad(loss)
    static_step = ts.to_static(eager_step)
    for epoch in track(range(EPOCHS), description="Training"):
        order = rng.permutation(len(train_images))[: len(train_images) // BATCH * BATCH]
        for batch in order.reshape(-1, BATCH):
            _, gradients = static_step(weights, train_images[batch], train_labels[batch])
            for name, gradient in gradients.items():
                weights[name] -= LEARNING_RATE * (1 - epoch / EPOCHS) * gradient

    digits, steps = classify(weights, test_images)
    right = digits == test_labels
    print(f"Held-out accuracy: {right.mean():.1%} of {len(right)} images")
    print(f"Steps of thought: {steps[right].mean():.1f} when right, {steps[~right].mean():.1f} when wrong")

    sample = weights, test_images[:BATCH], test_labels[:BATCH]
    (eager_loss, eager_gradients), (static_loss, static_gradients) = eager_step(*sample), static_step(*sample)
    np.testing.assert_allclose(static_loss, eager_loss)
    for name in weights:
        np.testing.assert_allclose(static_gradients[name], eager_gradients[name], atol=1e-10)
    print("Eager and static agree on the loss and on every gradient.")

    eager, static = seconds_per_call(eager_step, *sample), seconds_per_call(static_step, *sample)
    print(f"One training step: eager {eager * 1e3:.2f} ms, static {static * 1e3:.2f} ms ({eager / static:.0f}x)")
    return right.mean()


if __name__ == "__main__":
    main()
