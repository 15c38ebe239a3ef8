"""What cuDNN will be asked, seen on the CPU."""

import copy

import pytest
import torch
from torch import nn

from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.recurrent import suit_recurrent_layers
from fedmoo_app.tasks.networks.calling import NamedTensors

X = torch.linspace(-1, 1, 24).view(4, 2, 3)


def test_an_evaluated_layer_can_be_differentiated_and_drops_nothing(monkeypatch):
    plain, asked, lstm = nn.LSTM(3, 5, 2, dropout=0.5).eval(), [], torch._VF.lstm
    expected, layer = plain(X)[0], copy.deepcopy(plain)
    suit_recurrent_layers(layer)
    monkeypatch.setattr(torch._VF, "lstm", lambda *a: asked.append(a[5:7]) or lstm(*a))
    torch.testing.assert_close(layer(X)[0], expected)
    with torch.no_grad():
        layer(X)
    with pytest.raises(RuntimeError):
        layer(X[..., :2])
    assert (layer.dropout, layer.training) == (0.5, False)
    layer.train()(X)
    assert asked == [(0.0, True), (0.5, False), (0.5, True)]


def test_under_autocast_a_layer_keeps_its_own_precision():
    plain, x, state = nn.LSTM(3, 5), X.bfloat16(), torch.ones(1, 2, 5)
    suit_recurrent_layers(layer := copy.deepcopy(plain))
    expected = plain(x.float(), (state, state))[0]
    with torch.autocast("cpu", torch.bfloat16):
        for given in (x, nn.utils.rnn.pack_padded_sequence(x, [4, 4])):
            found = layer(given, hx=(state.bfloat16(), state))[0].data
            torch.testing.assert_close(found.view_as(expected), expected)
        assert torch.is_autocast_enabled("cpu")


def test_a_copy_of_a_layer_computes_with_its_own_weights():
    suit_recurrent_layers(layer := nn.GRU(3, 5, bias=False))
    other = copy.deepcopy(layer)
    nn.init.zeros_(other.weight_ih_l0)
    assert layer(X)[0].all() and not other(X)[0].any()


def test_on_a_device_the_weights_are_not_moved_out_of_the_vector(monkeypatch):
    monkeypatch.setattr("fedmoo_app.backends.flat.check_state", lambda _: None)
    model = FlatModel(lambda: nn.GRU(2, 5), NamedTensors.of_dense(X[..., :2].to("meta")))
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda _: pytest.fail("moved"))
    model.module.flatten_parameters()
