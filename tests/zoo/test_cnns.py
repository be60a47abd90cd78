import pytest
import torch

from bnlab.zoo import cnns
from bnlab.zoo.images import IMAGES

# The published counts, for 1,000 classes.
PARAMETERS = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "densenet121": 7_978_856,
    "mobilenet_v2": 3_504_872,
    "mobilenet_v3_small": 2_542_856,
    "efficientnet_b0": 5_288_548,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_parameter_count_is_the_published_one(name):
    with torch.device("meta"):
        assert sum(each.numel() for each in cnns.CNNS[name]().parameters()) == PARAMETERS[name]


def test_every_network_has_an_input_shape():
    assert list(cnns.CNNS) == list(IMAGES)


@pytest.mark.parametrize("name", ["efficientnet_b0", "tcn"])
def test_weights_are_seeded_and_keep_activations_near_one(name):
    state = torch.get_rng_state()
    network, again, sizes = cnns.build(name), cnns.build(name), []
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, network.state_dict().values(), again.state_dict().values()))
    for layer in network.modules():
        if hasattr(layer, "running_var"):
            layer.register_forward_hook(lambda _, __, y: sizes.append(y.square().mean()))
    with torch.no_grad():
        network(torch.randn(1, *IMAGES[name], generator=torch.Generator().manual_seed(1)))
    assert 0.1 < min(sizes) < max(sizes) < 10
