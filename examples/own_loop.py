"""A training loop of your own, with Adam and label smoothing, under a budget of bytes."""

import torch
from torch.nn.functional import cross_entropy

import fedmoo_app
from fedmoo_app import TrainerContext, TrainerData


def train(model: torch.nn.Module, data: TrainerData, context: TrainerContext) -> float:
    optimizer = torch.optim.Adam(model.parameters(), lr=context.learning_rate)
    total = 0.0
    for _ in range(context.local_epochs):
        for x, y in data:
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y, label_smoothing=0.1)
            (loss + context.criteria()).backward()
            optimizer.step()
            total += loss.item()
    return total / (context.local_epochs * len(data))


if __name__ == "__main__":
    summary = fedmoo_app.run(
        trainer="own_loop:train",
        learning_rate=0.003,
        model="mlp",
        num_partitions=4,
        n_ac=4,
        n_sc=2,
        num_server_rounds=10,
        codec="lattice",
        downlink_codec="lattice",
        budget_mb=2,
    )
    print(summary["test"])
