"""The real trainers on one rank, resumed from the places where their counting is most at risk."""

from itertools import islice

import pytest
import torch

import feeds
from tests.trainers import runs
from tests.trainers.runs import EPOCHS, STEPS, VALID_IDS, Seen, feeds_of, ids_of, plain_steps

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")
LENGTHS = pytest.mark.parametrize("has_length", [True, False], ids=["length", "no length"])
LOCAL = {"local": True}


@pytest.fixture(autouse=True)
def _forget_accelerate():
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.filterwarnings("error:The checkpoint is from the middle")
@pytest.mark.parametrize("has_length", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("run", [runs.script, runs.lightning, runs.accelerate, runs.hugging_face])
def test_a_resumed_run_has_the_steps_and_weights_of_an_unbroken_one(run, has_length, tmp_path):
    train, valid = feeds_of(has_length=has_length)
    whole = run(train, valid, tmp_path, **LOCAL)
    assert whole.steps == plain_steps(train)
    assert whole.validations[:EPOCHS] == [VALID_IDS] * EPOCHS
    stops = {step: step for step in (STEPS + 1, 2 * STEPS - 1, 2 * STEPS)}
    if run is runs.lightning:
        stops[f"epoch-{STEPS}"] = STEPS
    for checkpoint, step in stops.items():
        rest = run(train, valid, tmp_path, checkpoint, **LOCAL)
        assert rest.steps == whole.steps[step:], checkpoint
        assert rest.weights == whole.weights, checkpoint


def fitted(train, valid=None, **settings):
    trainer = runs.lightning_trainer(**settings)
    trainer.fit(runs.lightning_module(seen := Seen()), train, valid)
    return seen, trainer


@LENGTHS
def test_lightning_limits_give_new_rows_to_train_on_and_the_same_to_validate_on(has_length):
    train, valid = feeds_of(has_length=has_length)
    limits = {"limit_train_batches": 2, "limit_val_batches": 3}
    seen, _ = fitted(train.dataloader(**LOCAL), valid.dataloader(**LOCAL), **limits)
    assert seen.steps == [step for n, step in enumerate(plain_steps(train)) if n % STEPS < 2]
    assert seen.validations == [VALID_IDS[:18]] * EPOCHS


@pytest.mark.parametrize("call", ["loader", "dataloader"])
def test_with_restart_lightning_validates_on_one_sample_of_a_shuffled_feed(call):
    train, _ = feeds_of(has_length=True)
    valid = getattr(train, call)(restart=True, **LOCAL)
    seen, _ = fitted(train.dataloader(**LOCAL), valid, limit_val_batches=1)
    assert seen.validations == [plain_steps(train)[0]] * EPOCHS


def test_a_lightning_epoch_is_all_of_repeat():
    train, _ = feeds_of(has_length=True)
    assert fitted(train.repeat(3).dataloader(**LOCAL), max_epochs=1)[0].steps == plain_steps(train)


@LENGTHS
def test_a_dataloader_that_lightning_makes_anew_each_epoch_has_that_epochs_order(has_length):
    train, _ = feeds_of(has_length=has_length)
    module = runs.lightning_module(seen := Seen())
    type(module).train_dataloader = lambda self: train.dataloader(**LOCAL)
    runs.lightning_trainer(reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(module)
    assert seen.steps == plain_steps(train)


@pytest.mark.parametrize(("has_length", "times"), [(True, 1), (False, 1), (True, None)])
def test_lightning_goes_on_from_a_checkpoint_saved_after_max_steps(has_length, times, tmp_path):
    train, _ = feeds_of(has_length=has_length)
    first, trainer = fitted(train.repeat(times).dataloader(**LOCAL), max_steps=3)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    module = runs.lightning_module(rest := Seen())
    again = train.repeat(times).dataloader(**LOCAL)
    runs.lightning_trainer(max_steps=12, max_epochs=-1).fit(module, again, ckpt_path=path)
    assert first.steps + rest.steps == plain_steps(train)[:12]


@LENGTHS
def test_lightning_warns_if_a_resume_leaves_out_the_rest_of_an_epoch(has_length, tmp_path):
    train, _ = feeds_of(has_length=has_length)
    _, trainer = fitted(train.dataloader(**LOCAL), max_steps=3)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    module = runs.lightning_module(rest := Seen())
    with pytest.warns(feeds.FeedWarning, match="resume it with max_steps too"):
        runs.lightning_trainer().fit(module, train.dataloader(**LOCAL), ckpt_path=path)
    assert rest.steps == plain_steps(train)[STEPS:]


def test_lightning_predicts_on_every_row():
    loader = feeds_of(has_length=True)[1].dataloader(**LOCAL)
    batches = runs.lightning_trainer().predict(runs.lightning_module(Seen()), loader)
    assert [row for batch in batches for row in batch] == VALID_IDS


@LENGTHS
def test_accelerate_ends_an_accumulation_with_the_epoch(has_length):
    from accelerate import Accelerator

    accelerator, synced = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    loader = accelerator.prepare(feeds_of(has_length=has_length)[0].dataloader(**LOCAL))
    for _ in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
    assert synced == [False, True, False, True, True] * 2


@pytest.mark.parametrize("has_state", [True, False])
def test_skip_first_batches_skips_once_whether_or_not_a_state_was_loaded(has_state):
    from accelerate import Accelerator

    train, _ = feeds_of(has_length=True)
    (first := train.dataloader(**LOCAL)).set_epoch(1)
    list(islice(first, 2))
    loader = (accelerator := Accelerator(cpu=True)).prepare(train.dataloader(**LOCAL))
    if has_state:
        loader.load_state_dict(first.state_dict())
    loader.set_epoch(1)
    rest = [*accelerator.skip_first_batches(loader, 2), *loader]
    assert [ids_of(batch) for batch in rest] == plain_steps(train)[STEPS + 2 :]


@pytest.mark.slow
@LENGTHS
def test_the_trainer_resumes_twice_with_accumulated_gradients(has_length, tmp_path):
    train, _ = feeds_of(has_length=has_length)
    settings = {"gradient_accumulation_steps": 2, "max_steps": 9, "eval_strategy": "no"}
    for checkpoint, steps_before in [(None, 0), (4, STEPS + 2), (7, 2 * STEPS + 2)]:
        seen, loader = Seen(), train.dataloader(**LOCAL)
        trainer = runs.hugging_face_trainer(loader, None, tmp_path, seen, **settings)
        trainer.train(checkpoint and f"{tmp_path}/checkpoint-{checkpoint}")
        assert seen.steps == plain_steps(train)[steps_before:]


def test_the_trainer_may_evaluate_on_the_dataloader_that_it_trains_on(tmp_path):
    train, _ = feeds_of(has_length=True)
    loader, seen = train.dataloader(**LOCAL), Seen()
    settings = {"eval_strategy": "steps", "eval_steps": 7, "save_strategy": "no"}
    runs.hugging_face_trainer(loader, loader, tmp_path, seen, **settings).train()
    assert seen.steps == plain_steps(train)
    assert {tuple(sorted(rows)) for rows in seen.validations} == {tuple(runs.TRAIN_IDS)}


def test_a_plain_trainer_is_told_what_to_override(tmp_path):
    import transformers

    loader = feeds_of(has_length=True)[0].dataloader(**LOCAL)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True)
    with pytest.raises(feeds.RecipeError, match="return it from get_train_dataloader"):
        transformers.Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=loader).train()
