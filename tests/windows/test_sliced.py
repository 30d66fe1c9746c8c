import pytest
import torch

from feeds import DataError, RecipeError, Sliced, SlidingWindow

WINDOW = SlidingWindow((-1, -1, 4, 4), 3, edge="mirror")


class Net(torch.nn.Module):
    """Treats each pixel alone, so that cutting changes nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(3, 1, 1)
        self.seen = []

    def forward(self, batch):
        self.seen.append(tuple(batch["image"].shape))
        assert len(batch["name"]) == len(batch["image"])
        score = self.conv(batch["image"]) * batch["gain"][:, None, None, None] + batch["mask"]
        return batch | {"score": score, "loss": score.mean()}


@pytest.fixture
def batch():
    torch.manual_seed(1)
    return {
        "image": torch.rand(2, 3, 9, 11, requires_grad=True),
        "mask": torch.rand(2, 1, 9, 11),
        "gain": torch.tensor([1.0, 5.0]),
        "name": ["a", "b"],
    }


@pytest.mark.parametrize("edge", ["partial", "constant", "mirror", "nopad"])
@pytest.mark.parametrize("per_call", [1, 5])
def test_outputs_and_gradients_equal_those_of_the_whole(batch, edge, per_call):
    net, window = Net(), SlidingWindow((-1, -1, 4, 4), 3, edge=edge)
    options = {"unslice": "score", "blend": "gaussian", "pieces_per_call": per_call}
    sliced = Sliced(net, window, slice=["image", "mask"], **options)
    found, expected = sliced(batch)["score"], net(batch)["score"]
    torch.testing.assert_close(found, expected)
    leaves = [batch["image"], *sliced.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(found.square().mean(), leaves),
        torch.autograd.grad(expected.square().mean(), leaves),
    )


def test_pieces_share_a_call(batch):
    net = Net()
    output = Sliced(net, WINDOW, slice=["image", "mask"], pieces_per_call=5)(batch)
    assert net.seen == [(10, 3, 4, 4), (10, 3, 4, 4), (4, 3, 4, 4)]
    assert output["name"] == ["a", "b"]


def test_by_default_the_sliced_keys_are_stitched_and_the_rest_listed(batch):
    output = Sliced(Net(), WINDOW, slice=["image", "mask"])(batch)
    torch.testing.assert_close(output["image"], batch["image"])
    assert output["gain"] is batch["gain"]
    assert [len(output[key]) for key in ("score", "loss")] == [12, 12]


def test_one_wrapper_may_slice_and_another_unslice(batch):
    net = Net()
    cutting = Sliced(net, WINDOW, slice=["image", "mask"], unslice=None)
    assert len(cutting(batch)["image"]) == 12
    both = Sliced(cutting, WINDOW, slice=None, unslice="score", shape=(-1, -1, 9, 11))
    torch.testing.assert_close(both(batch)["score"], net(batch)["score"])


@pytest.mark.parametrize(
    ("mode", "calls"), [("train", [12, 1]), ("eval", [1, 12]), (None, [12, 12])]
)
def test_mode_limits_the_cutting(batch, mode, calls):
    net = Net()
    sliced = Sliced(net, WINDOW, slice=["image", "mask"], mode=mode)
    for training, expected in zip([True, False], calls, strict=True):
        net.seen.clear()
        sliced.train(training)(batch)
        assert len(net.seen) == expected


def test_squeeze_runs_a_flat_model_over_a_volume():
    conv, volume = torch.nn.Conv2d(1, 2, 3, padding=1), torch.rand(2, 1, 3, 5, 5)
    window = SlidingWindow((-1, -1, 1, -1, -1), squeeze=True)
    sliced = Sliced(lambda b: {"x": conv(b["x"])}, window, slice="x", pieces_per_call=2)
    expected = torch.stack([conv(plane) for plane in volume.unbind(2)], 2)
    torch.testing.assert_close(sliced({"x": volume})["x"], expected)


def test_a_module_may_work_in_place():
    x = torch.ones(1, 10)
    sliced = Sliced(lambda b: {"x": b["x"].mul_(2)}, SlidingWindow((-1, 4), 2), slice="x")
    assert sliced({"x": x})["x"].tolist() == (2 * x).tolist() == [[2] * 10]


def test_mistakes_name_the_key(batch):
    keys = ["image", "mask"]
    with pytest.raises(RecipeError, match=r"batch has no key 'imag'\. Did you mean 'image'"):
        Sliced(Net(), WINDOW, slice="imag")(batch)
    with pytest.raises(RecipeError, match="output has no key 'scores'"):
        Sliced(Net(), WINDOW, slice=keys, unslice="scores")(batch)
    with pytest.raises(RecipeError, match="must be a dict, not a Tensor"):
        Sliced(lambda b: b["image"], WINDOW, slice=keys)(batch)
    with pytest.raises(DataError, match=r"output 'loss'.*has shape \(\)"):
        Sliced(Net(), WINDOW, slice=keys, unslice="loss")(batch)
    with pytest.raises(DataError, match=r"'mask': \(2, 1, 9, 10\)"):
        Sliced(Net(), WINDOW, slice=keys)(batch | {"mask": torch.rand(2, 1, 9, 10)})
    with pytest.raises(DataError, match="cuts no piece"):
        Sliced(Net(), SlidingWindow((-1, -1, 16, 16)), slice=keys)(batch)
    with pytest.raises(RecipeError, match="keys to unslice and a shape"):
        Sliced(Net(), WINDOW, slice=None, unslice="score")
