"""Seeded rows of logits and sampling settings that reach the corners of a draw."""

import numpy as np

SIZES = (1, 2, 7, 300, 512, 1025, 5003)
SETTINGS = {
    "temperature": (1e-5, 0.01, 0.3, 0.8, 1, 1, 2, 7, 1e3, 1e30),
    "top_p": (0, 1e-4, 0.05, 0.37, 0.9, 0.95, 0.999999, 1, 1),
    "top_k": (0, 0, 0, 0, 0, -1, 2, 40, 1024, 2000),
    "min_p": (0, 0, 0, 0, 1e-30, 0.05, 0.7, 1),
}


def random_draw(seed, sizes=SIZES):
    """Logits, the fields of `Sampling`, and a position. RandomState's streams are the same in every numpy."""
    random = np.random.RandomState(seed)
    size = random.choice(sizes)
    logits = random.normal(0, random.choice([1e-6, 0.05, 1, 3, 30]), size)
    if random.rand() < 0.3:  # peaked
        logits[random.randint(size, size=5)] += 12
    if random.rand() < 0.3:  # ties, as bf16 gives
        step = random.choice([1 / 64, 1])
        logits = np.round(logits / step) * step
    logits += random.choice([0, 0, -20, 1e4])
    if random.rand() < 0.05:  # after an extreme penalty
        logits[random.randint(size, size=3)] *= 1e20
    if random.rand() < 0.3:  # a grammar's mask
        banned = random.rand(size) < random.choice([0.5, 0.99])
        banned[random.randint(size)] = False
        logits[banned] = -np.inf
    fields = {name: values[random.randint(len(values))] for name, values in SETTINGS.items()}
    fields["seed"] = int.from_bytes(random.bytes(8), "little")
    return logits.astype(np.float32), fields, int(random.randint(100_000))
