"""SCAFFOLD (Karimireddy et al., 2020), written with fedmoo's public names alone.

python examples/custom_scaffold.py      # trains with it, and compares with the built-in
pytest examples/custom_scaffold.py      # runs the contract tests on it
"""

import fedmoo_app
from fedmoo_app.contracts import Contract


class Scaffold(fedmoo_app.Correction):
    """A client's memory is its control variate c_i, and the memories' mean is c."""

    sends_mean = True
    needs_sgd = True

    def correct(self, training, loss, gradient):
        # On a client, for each batch.
        gradient += training.mean
        gradient -= training.memory

    def change(self, contribution, mean):
        # After a round, on the client and on the server alike. The update is the rate times the
        # sum of the corrected gradients, so this makes c_i the mean of the client's own gradients.
        return -contribution.delta / (contribution.steps * contribution.rate) - mean


class TestScaffold(Contract):
    settings = {"correction": "custom_scaffold:Scaffold"}  # noqa: RUF012


def trained(correction):
    return fedmoo_app.run(
        correction=correction,
        partition="dirichlet:0.2",
        num_partitions=10,
        n_ac=10,
        n_sc=5,
        num_server_rounds=20,
        log=lambda line: None,
    )


if __name__ == "__main__":
    own, built_in = trained("custom_scaffold:Scaffold"), trained("scaffold")
    print(f"Test accuracy: {own['test']['accuracy']:.3f}")
    print(
        f"The same weights as the built-in: {own['weights_sha256'] == built_in['weights_sha256']}"
    )
