import json
from pathlib import Path

import pytest

import feeds

SAMPLES = Path(__file__).parents[2] / "samples"
FITTED = {
    "vocab": feeds.Vocab(["the", "café", "猫"], lower=True),
    "scaler": feeds.Scaler({"age": 30, "xy": [1.5, -2]}, {"age": 10, "xy": [0.5, 0]}),
    "categories": feeds.Categories(
        {"city": ["Lima", "Oslo"], "code": [2**53 + 1, -1], "dose": [0.5, float("inf")]}
        | {"flag": [True], "raw": [b"\xff"]}
    ),
}


def sample(kind):
    return json.loads((SAMPLES / f"{kind}-v1.json").read_bytes())


def load(kind, content, folder):
    (folder / "saved.json").write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    return type(FITTED[kind]).load(folder / "saved.json")


@pytest.mark.parametrize("kind", FITTED)
def test_version_1_is_read_and_written(kind, tmp_path):
    assert type(FITTED[kind]).load(SAMPLES / f"{kind}-v1.json") == FITTED[kind]
    FITTED[kind].save(tmp_path / "new" / "saved.json")
    assert json.loads((tmp_path / "new" / "saved.json").read_bytes()) == sample(kind)


def test_the_digests_that_states_hold_are_pinned():
    stages = [
        feeds.stages.Tokenize("text", FITTED["vocab"]),
        FITTED["scaler"],
        FITTED["categories"],
    ]
    assert list(map(str, stages)) == [
        "tokenize('text', vocab 0f4ae206082b, bos=False, eos=False)",
        "map(scaler fe83265015aa)",
        "map(categories 62ce59349b32)",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_read(encoding, tmp_path):
    text = json.dumps(sample("vocab"), ensure_ascii=False, indent=4).replace("\n", "\r\n")
    assert load("vocab", text.encode(encoding), tmp_path) == FITTED["vocab"]


@pytest.mark.parametrize("kind", FITTED)
def test_a_newer_version_is_refused(kind, tmp_path):
    with pytest.raises(feeds.StateError, match=r"saved.json has format version 3.*Upgrade"):
        load(kind, sample(kind) | {"version": 3}, tmp_path)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("vocab", {"entries": ["a"]}),
        ("vocab", {"entries": None}),
        ("vocab", {"version": "1"}),
        ("vocab", {"tokens": "os.system"}),
        ("scaler", {"std": {"age": 1}}),
        ("scaler", {"mean": {"age": "old", "xy": [1, 2]}}),
        ("categories", {"columns": {"city": {"type": "str", "values": ["a", "a"]}}}),
        ("categories", {"columns": {"city": {"type": "bytes", "values": [1]}}}),
        ("categories", {"columns": []}),
    ],
)
def test_damage_is_reported(kind, change, tmp_path):
    with pytest.raises(feeds.StateError, match=r"saved\.json is damaged"):
        load(kind, sample(kind) | change, tmp_path)


def test_other_files_are_refused(tmp_path):
    for content in (b"", b'{"format": "feeds.vo', b"\x80\x04", b"[" * 10**5):
        with pytest.raises(feeds.StateError, match="is not JSON"):
            load("vocab", content, tmp_path)
    with pytest.raises(feeds.StateError, match=r"not written by Vocab.save.*feeds.scaler"):
        load("vocab", sample("scaler"), tmp_path)
    with pytest.raises(feeds.StateError, match="There is no file"):
        feeds.Vocab.load(tmp_path / "absent.json")


def test_a_bucket_serves_as_well(gcs):
    url = f"{gcs.bucket()}/run/vocab.json"
    FITTED["vocab"].save(url, storage_options=gcs.options)
    assert feeds.Vocab.load(url, storage_options=gcs.options) == FITTED["vocab"]
