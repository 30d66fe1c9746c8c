import io

import numpy as np
import pytest
import soundfile

import feeds
from feeds.stages.decoding import audio
from tests.image_files import write_files
from tests.reading import rows


def tone(rate, seconds=0.25):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 2


def encoded(samples, rate=8000, format="WAV"):
    soundfile.write(out := io.BytesIO(), samples, rate, format=format)
    return out.getvalue()


def of(*files):
    return feeds.from_columns({"sound": list(files)})


def test_channels_are_averaged_or_kept_and_each_rate_is_told():
    feed = of(encoded([[0.5, 0.25], [-1, 0], [0, 0]]), encoded([0.5], 44_100, "FLAC"), encoded([]))
    assert rows(feed.decode_audio("sound"), "sound") == [[0.375, -0.5, 0], [0.5], []]
    assert rows(feed.decode_audio("sound"), "sound_rate") == [8000, 44_100, 8000]
    both = [[[0.5, -1, 0], [0.25, 0, 0]], [[0.5]], [[]]]
    assert rows(feed.decode_audio("sound", mono=False), "sound") == both


def test_resampling_keeps_the_tone():
    feed = of(*(encoded(tone(rate), rate) for rate in (8000, 16_000, 44_100)))
    batch = feed.decode_audio("sound", rate=16_000).peek()
    assert list(batch) == ["sound"]
    for samples in batch["sound"]:
        assert samples.numpy().dtype == np.float32
        np.testing.assert_allclose(samples[200:-200], tone(16_000)[200:-200], atol=1e-3)


@pytest.mark.parametrize("format", ["WAV", "AIFF", "FLAC", "OGG", "MP3"])
def test_a_cut_file_is_named_or_skipped(tmp_path, format):
    data = encoded(np.random.default_rng(0).uniform(-0.5, 0.5, 40_000), 16_000, format)
    feed = feeds.read_files(write_files(tmp_path, {"a": data, "b": data[: len(data) * 3 // 4]}))
    with pytest.raises(feeds.DataError, match=r"cannot decode '.*/b': "):
        feed.decode_audio("bytes").peek()
    with pytest.warns(feeds.FeedWarning, match="skipped"):
        assert list(map(len, rows(feed.decode_audio("bytes", on_error="skip"), "bytes"))) == [
            40_000
        ]


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    data = encoded([0.5, 0.25])
    piped = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    assert rows(of(piped).decode_audio("sound"), "sound") == [[0.5, 0.25]]


def test_too_many_samples_are_refused_before_they_are_made(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES", 3000)
    with pytest.raises(feeds.DataError, match="4,000 samples, and the limit is 3,000"):
        of(encoded(tone(8000))).decode_audio("sound", rate=16_000).peek()
