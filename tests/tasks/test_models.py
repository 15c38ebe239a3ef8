import pytest
import torch
from harness import build_model


def test_lenet_has_62006_parameters_on_cifar10():
    assert sum(each.numel() for each in build_model("lenet", (3, 32, 32), 10).parameters()) == 62006


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 96, 96), (3, 17, 40), (7,)])
def test_the_default_model_adapts_to_the_input_and_stays_small(shape):
    model = build_model("cnn", shape, 3)
    assert model(torch.zeros(2, *shape)).shape == (2, 3)
    assert sum(each.numel() for each in model.parameters()) < 100_000


def test_resnet18_is_torchvisions():
    import torch
    import torchvision

    from fedmoo_app.tasks.networks.models import resnet18

    models, x = [], torch.randn(2, 3, 33, 33)
    for build in (
        lambda: resnet18((3, 33, 33), 5),
        lambda: torchvision.models.resnet18(num_classes=5),
    ):
        torch.manual_seed(0)
        models.append(build())
    ours, theirs = ([*each.state_dict().items(), ("outputs", each(x))] for each in models)
    assert [name for name, _ in ours] == [name for name, _ in theirs]
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)
