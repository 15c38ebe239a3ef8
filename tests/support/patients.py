"""Made-up hospitals with two classes."""

import numpy as np


def patients(count, seed=0, share=0.3, features=4):
    rng = np.random.default_rng(seed)
    is_ill = rng.random(count) < share
    x = rng.normal(size=(count, features))
    x[:, 0] += 1.5 * is_ill
    return x, np.where(is_ill, "ill", "well")


def save_patients(path, train, test):
    np.savez(path, x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
    return str(path)


def hospitals(folder, sizes=(150, 150, 150)):
    """Their node configs."""
    configs = []
    for number, size in enumerate(sizes):
        samples = patients(size, 2 * number), patients(100, 2 * number + 1)
        configs.append({"data-path": save_patients(folder / f"{'abcdef'[number]}.npz", *samples)})
    return configs
