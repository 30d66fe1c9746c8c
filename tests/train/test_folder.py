import copy
import errno
import json
import pickle
import random
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import ray.train
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import feeds
from feeds.core.errors import StorageError
from feeds.train import files, folder
from feeds.train.metrics import reportable
from feeds.train.tree import Flattener, unflatten

SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint-v1"


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def save(path, metrics=None, **things):
    folder.save(path, metrics or {}, things, rank=0, ranks=1)


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.layout, got.shape) == (wanted.dtype, wanted.layout, wanted.shape)
        assert got.to_dense().tolist() == wanted.to_dense().tolist()
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other)
    else:
        assert repr(got) == repr(wanted) or (isinstance(wanted, set | frozenset) and got == wanted)


def every_kind():
    grid = torch.arange(6.0).reshape(2, 3)
    return {
        "plain": [None, True, 2**80, -0.0, 0.1, "é\ud800", {"tensor": "not one"}],
        "floats": (float("inf"), float("-inf"), float("nan"), 1 - 2j),
        "keys": {0: "int", "0": "str", (1, 2): "tuple", None: "none"},
        "containers": [{1}, frozenset({2}), deque([3], 4), range(1, 9, 2), torch.Size([2, 3])],
        "mappings": [Counter({3: 2}), OrderedDict(b=1, a=2), defaultdict(list, a=[1])],
        "bytes": [b"\x00\xff", bytearray(b"a")],
        "torch": [torch.bfloat16, torch.device("cuda:1")],
        "views": [grid, grid.T, grid[1], grid[0, 0], grid[:0], grid[0].expand(2, 3)],
        "dtypes": [grid.to(kind) for kind in (torch.bfloat16, torch.bool, torch.complex128)],
        "sparse": [grid.to_sparse()],
        "a/b": torch.tensor(1),
        "a": {"b": torch.tensor(2)},
        "numpy": [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2)), np.array(["ab"])],
        "scalars": [np.float64(0.5), np.int8(3), np.bool_(True), np.datetime64("2020-01-02")],
    }


def test_every_kind_of_value_comes_back_as_it_was(tmp_path):
    save(tmp_path, thing=Holder(every_kind()))
    feeds.train.load(tmp_path, thing=(loaded := Holder()))
    assert_same(loaded.state, every_kind())
    assert loaded.state["numpy"][0].flags.writeable


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.integers() | st.text() | st.sampled_from(["tensor", "dict"])


@given(st.recursive(leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(keys, x)))
def test_any_nesting_survives_strict_json(value):
    text = json.dumps(Flattener().flatten(value, ("thing",)), allow_nan=False)
    assert_same(unflatten(json.loads(text), {}.__getitem__), value)


OPTIMIZERS = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
SCHEDULERS = {
    "step": lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "cycle": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "swa": lambda o: swa_utils.SWALR(o, 0.05, 5),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [2]
    ),
}


def training(optimizer, scheduler):
    model = nn.Embedding(4, 2, sparse=optimizer == "SparseAdam")
    things = {"model": model, "optimizer": getattr(torch.optim, optimizer)(model.parameters())}
    return things | ({"scheduler": SCHEDULERS[scheduler](things["optimizer"])} if scheduler else {})


def take_steps(model, optimizer, scheduler=None):
    def loss():
        optimizer.zero_grad()
        (value := (model(torch.tensor([0, 1, 3])) - 1).pow(4).sum()).backward()
        return value.detach()

    for _ in range(3):
        optimizer.step(loss)
        if scheduler:
            scheduler.step(*[1.0][: isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)])


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [*((name, None) for name in OPTIMIZERS), *(("AdamW", name) for name in SCHEDULERS)],
)
def test_training_goes_on_exactly(tmp_path, optimizer, scheduler):
    torch.manual_seed(0)
    first, second = training(optimizer, scheduler), training(optimizer, scheduler)
    take_steps(**first)
    save(tmp_path, **first)
    feeds.train.load(tmp_path, **second)
    take_steps(**first)
    take_steps(**second)
    assert torch.equal(first["model"].weight, second["model"].weight)


def test_a_grad_scaler_keeps_its_scale(tmp_path):
    save(tmp_path, scaler=torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=7))
    feeds.train.load(tmp_path, scaler=(scaler := torch.amp.GradScaler("cpu")))
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (8.0, 7)


@pytest.mark.parametrize("given", [str, Path, Path.as_uri, ray.train.Checkpoint.from_directory])
def test_load_takes_a_checkpoint_a_folder_or_a_uri(given):
    assert feeds.train.load(given(SAMPLE)) == {"loss": 0.25}


def test_layer_versions_are_kept(tmp_path):
    save(tmp_path, model=(model := nn.Sequential(nn.BatchNorm1d(2))))
    feeds.train.load(tmp_path, model=(loaded := Holder()))
    assert loaded.state._metadata == model.state_dict()._metadata


def test_tied_weights_are_stored_once_under_a_readable_name(tmp_path):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    save(tmp_path, model=model)
    assert list(load_file(tmp_path / "checkpoint.safetensors")) == ["model/0.weight"]


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrapped_and_bare_models_interchange(tmp_path, wrap):
    first, second, third = (nn.Linear(2, 2) for _ in range(3))
    save(tmp_path, model=wrap(first))
    feeds.train.load(tmp_path, model=second)
    feeds.train.load(tmp_path, model=wrap(third))
    assert torch.equal(first.weight, second.weight)
    assert torch.equal(first.weight, third.weight)


def draw():
    return torch.rand(1).item(), np.random.normal(), random.gauss()


def test_each_rank_gets_its_random_state_and_new_ranks_get_their_own(tmp_path):
    following = []
    for rank in range(2):
        draw()
        folder.save(tmp_path, {}, {}, rank=rank, ranks=2)
        following.append(draw())

    def restored(rank):
        folder.load(tmp_path, {}, where="here", rank=rank)
        return draw()

    draws = [restored(rank) for rank in range(4)]
    assert draws[:2] == following
    assert len({number for one in draws for number in one}) == 12
    assert restored(3) == draws[3]


def test_loading_unpickles_nothing_and_leaves_the_random_state(tmp_path, monkeypatch):
    save(tmp_path, {"loss": 0.5}, thing=Holder(every_kind()))
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    for module, name in [(pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.delattr(module, name)
    draw()
    before = torch.get_rng_state()
    assert feeds.train.load(tmp_path, thing=Holder()) == {"loss": 0.5}
    assert torch.equal(torch.get_rng_state(), before)


def test_a_value_that_needs_pickle_is_refused_by_its_path(tmp_path):
    with pytest.raises(feeds.RecipeError, match=r"thing\['hooks'\]\[1\], which is a function"):
        save(tmp_path, thing=Holder({"hooks": [0, draw]}))


def test_a_state_that_holds_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(feeds.RecipeError, match="holds itself"):
        save(tmp_path, thing=Holder(loop))


def test_wrong_calls_say_what_to_do(tmp_path):
    save(tmp_path, model=nn.Linear(2, 2))
    with pytest.raises(feeds.StateError, match=r"no 'modle'\. Did you mean 'model'"):
        feeds.train.load(tmp_path, modle=nn.Linear(2, 2))
    with pytest.raises(feeds.StateError, match=r"(?s)'model' does not fit.*size mismatch"):
        feeds.train.load(tmp_path, model=nn.Linear(2, 3))
    with pytest.raises(feeds.StateError, match="no checkpoint folder"):
        feeds.train.load(tmp_path / "absent")
    with pytest.raises(feeds.RecipeError, match=r"'step' is a int.*go in the metrics"):
        feeds.train.checkpoint({}, step=3)
    with pytest.raises(feeds.RecipeError, match="metrics must be"):
        feeds.train.checkpoint(nn.Linear(2, 2))
    for call in (feeds.train.checkpoint, feeds.train.restore):
        with pytest.raises(feeds.RecipeError, match="inside a Ray Train worker"):
            call()


def test_tensors_in_metrics_become_numbers():
    loss = torch.tensor(0.5, requires_grad=True)
    assert reportable({"loss": loss, "by": [np.int64(2)]}) == {"loss": 0.5, "by": [2]}


def test_keys_of_metrics_do_not_change_or_merge_in_silence():
    with pytest.warns(feeds.FeedWarning, match=r"keys of metrics\['recall'\].*str\(key\)"):
        assert reportable({"recall": {0: 0.5}}) == {"recall": {"0": 0.5}}
    with pytest.raises(feeds.RecipeError, match="two keys of metrics are the same"):
        reportable({1: 0.5, "1": 0.25})


def test_a_negated_view_keeps_its_sign(tmp_path):
    z = torch.tensor([1 + 2j])
    save(tmp_path, thing=Holder([z.imag, z.conj().imag]))
    feeds.train.load(tmp_path, thing=(loaded := Holder()))
    assert [part.item() for part in loaded.state] == [2, -2]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make", [lambda: np.ma.masked_equal([1, 2], 2), lambda: torch.eye(2).to_sparse_bsr((1, 1))]
)
def test_a_value_that_comes_back_as_another_kind_is_warned_of(tmp_path, make):
    with pytest.warns(feeds.FeedWarning, match=r"thing\['x'\] is a .* gives it back as"):
        save(tmp_path, thing=Holder({"x": make()}))


def test_a_model_without_weights_is_refused(tmp_path):
    with pytest.raises(feeds.RecipeError, match=r"model\['weight'\].*meta device"):
        save(tmp_path, model=nn.Linear(2, 2, device="meta"))


@pytest.mark.filterwarnings("error::feeds.FeedWarning")
def test_resuming_into_a_narrower_model_is_warned_of(tmp_path):
    save(tmp_path, model=nn.Linear(9, 9))
    folder.load(tmp_path, {"model": nn.Linear(9, 9).double()}, where="here", rank=0)
    with pytest.warns(feeds.FeedWarning, match=r"model\['weight'\] was saved as torch.float32"):
        folder.load(tmp_path, {"model": nn.Linear(9, 9).bfloat16()}, where="here", rank=0)


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_a_storage_fault_is_not_taken_for_a_bad_checkpoint(tmp_path, monkeypatch):
    save(tmp_path, loader=(loader := Holder()))
    loader.load_state_dict = failing(StorageError("Gave up"))
    with pytest.raises(StorageError, match="Gave up"):
        feeds.train.load(tmp_path, loader=loader)
    monkeypatch.setattr(Path, "read_bytes", failing(OSError(errno.ESTALE, "")))
    with pytest.raises(StorageError, match="Cannot read the checkpoint"):
        feeds.train.load(tmp_path)


def test_a_full_disk_is_named_as_such(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "write_text", failing(OSError(errno.ENOSPC, "")))
    with pytest.raises(StorageError, match=r"No space left on device\. Free some space"):
        save(tmp_path)
    full = SafetensorError("Error while serializing: I/O error: No space left (os error 28)")
    monkeypatch.setattr(files, "save_file", failing(full))
    with pytest.raises(StorageError, match=r"No space left on device\. Free some space"):
        save(tmp_path)


def test_a_tune_trial_is_no_train_worker(monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable_fn_utils._in_tune_session", lambda: True)
    with pytest.raises(DeprecationWarning):
        ray.train.get_context()
    with pytest.raises(feeds.RecipeError, match="inside a Ray Train worker"):
        feeds.train.restore()


def test_the_sample_of_version_1_loads():
    model, kinds = nn.Linear(2, 1), Holder()
    optimizer = torch.optim.Adam(model.parameters())
    things = {"model": model, "optimizer": optimizer, "kinds": kinds}
    assert folder.load(SAMPLE, things, where="sample", rank=0) == {"loss": 0.25}
    assert model.weight.tolist() == [[1.0, 2.0]]
    assert optimizer.state[model.weight]["step"] == 1
    assert_same(kinds.state, every_kind())
    assert random.random() == random.Random(7).random()


def edited(saved, **changes):
    return json.dumps(copy.deepcopy(saved) | changes).encode()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("json", lambda b: edited(json.loads(b), version=2), "version 2.*Upgrade feeds"),
        ("json", lambda b: b[:-40], "damaged"),
        ("json", lambda b: b"[]", "not written by feeds"),
        ("json", lambda b: b"[" * 100_000, "damaged"),
        ("json", lambda b: edited(json.loads(b), about={}), "damaged"),
        ("json", lambda b: b.replace(b'"deque"', b'"eval"'), "'eval' is no kind"),
        ("json", lambda b: b.replace(b'">u2"', b'"O"'), "damaged"),
        ("safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "checksum"),
        ("safetensors", lambda b: b"", "checksum"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, name, change, message):
    path = shutil.copytree(SAMPLE, tmp_path / "copy") / f"checkpoint.{name}"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(feeds.StateError, match=message):
        feeds.train.load(path.parent, kinds=Holder())
