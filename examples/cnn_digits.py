"""Train a convolutional network on scikit-learn's digits. Each whole training step is one native program."""

import time

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tostatic as ts
from tostatic import nn

EPOCHS, BATCH = 15, 32

ts.seed(0)
model = nn.Sequential(
    nn.Conv2D(1, 16, 3, padding=1),
    nn.BatchNorm2D(16),
    nn.ReLU(),
    nn.Conv2D(16, 32, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2D(2),
    lambda x: x.reshape(len(x), -1),
    nn.Dropout(0.25),
    nn.Linear(32 * 4 * 4, 10),
)
optimizer = ts.optim.Momentum(parameters=model.parameters(), use_nesterov=True, weight_decay=5e-4)


@ts.to_static
def train_step(images, labels):
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def accuracy(images, labels):
    model.eval()
    with ts.no_grad():
        right = model(images).argmax(axis=1) == labels
    model.train()
    return right.mean().item()


def main():
    digits, rng = load_digits(), np.random.default_rng(0)
    pixels = (digits.images[:, None] / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(pixels, digits.target, random_state=0)
    start = time.perf_counter()
    for epoch in track(range(EPOCHS), "Training"):
        optimizer.set_lr(0.025 * (1 + np.cos(np.pi * epoch / EPOCHS)))
        batches = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        loss = np.mean([train_step(images[batch], labels[batch]).item() for batch in batches])
        score = accuracy(test_images, test_labels)
        print(f"epoch {epoch + 1:2}: loss {loss:.4f}, held-out accuracy {score:.1%}")
    print(f"{time.perf_counter() - start:.1f} s in all; programs captured: {len(train_step.programs)}")
    return score


if __name__ == "__main__":
    main()
