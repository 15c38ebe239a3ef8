"""A criterion of the server's own: a model whose units can be pruned."""

import torch

import fedmoo_app


def group_lasso(model: torch.nn.Module) -> torch.Tensor:
    """The sum, over units and filters, of the length of their incoming weights."""
    layers = [weight for weight in model.parameters() if weight.dim() > 1]
    return torch.cat([weight.flatten(1).norm(dim=1) for weight in layers]).sum()


if __name__ == "__main__":
    summary = fedmoo_app.run(
        criteria="custom_criterion:group_lasso:0.01",
        lambda_=0.5,
        model="mlp",
        num_partitions=4,
        n_ac=4,
        n_sc=2,
        num_server_rounds=20,
    )
    print(summary["criteria"])
