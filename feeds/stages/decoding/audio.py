"""Encoded sound as float32 samples."""

import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feeds.columns.arrays import arrays_of
from feeds.columns.base import Column, Dense
from feeds.core.errors import flag, whole_number
from feeds.core.schema import Field, Schema
from feeds.order.arrays import Array
from feeds.stages.base import Context
from feeds.stages.decoding.base import DecodingStage

MAX_SAMPLES = 500_000_000  # over all channels, before and after resampling
UNKNOWN_LENGTH = 0x7F000000  # from here up, a length is what a writer to a pipe puts in its place

# libsndfile reads what there is of a cut file, and says so only in its log.
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_NO_LAST_PAGE = "lacks an end-of-stream bit"


class Sound(NamedTuple):
    samples: Array  # (samples,), or (channels, samples)
    rate: int

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes


class DecodeAudio(DecodingStage):
    call, extra, modules = "decode_audio", "audio", ("soundfile", "soxr")

    def __init__(
        self, column: str, *, rate: int | None = None, mono: bool = True, on_error: str = "raise"
    ) -> None:
        super().__init__(column, on_error)
        self._rate = None if rate is None else whole_number("decode_audio's rate", rate)
        self._mono = flag("decode_audio's mono", mono)

    def fields(self) -> Schema:
        samples = {self._column: Field("float32", (None,) if self._mono else (None, None))}
        return samples if self._rate else samples | {f"{self._column}_rate": Field("int64")}

    def decoder(self, context: Context) -> Callable[[Any], Sound]:
        import soundfile
        import soxr

        def decode(data: Any) -> Sound:
            try:
                with soundfile.SoundFile(io.BytesIO(data)) as file:
                    samples, rate = self._read(file, data), file.samplerate
            except soundfile.LibsndfileError as error:
                raise ValueError(error.error_string) from None
            if self._mono:
                samples = samples.mean(axis=1)
            if self._rate not in (None, rate):
                samples = soxr.resample(samples, rate, self._rate)
            return Sound(samples.T, self._rate or rate)

        return decode

    def columns(self, decoded: list[Sound]) -> dict[str, Column]:
        cells = Dense(np.concatenate([sound.samples.reshape(-1) for sound in decoded]))
        shapes = np.array([sound.samples.shape for sound in decoded])
        made: dict[str, Column] = {self._column: arrays_of(cells, shapes)}
        if not self._rate:
            made[f"{self._column}_rate"] = Dense(np.array([one.rate for one in decoded], np.int64))
        return made

    def _read(self, file: Any, data: Any) -> Array:
        """(samples, channels)."""
        log = file.extra_info
        chunks = [(int(said), int(found)) for said, found in _SHORT_CHUNK.findall(log)]
        if _NO_LAST_PAGE in log or any(found < said < UNKNOWN_LENGTH for said, found in chunks):
            raise ValueError("it is cut short")
        count = file.frames * file.channels * max((self._rate or 0) / file.samplerate, 1)
        if count > MAX_SAMPLES:
            raise ValueError(f"it has {count:,.0f} samples, and the limit is {MAX_SAMPLES:,}")
        samples: Array = file.read(dtype="float32", always_2d=True)
        # An MP3's length is a guess, unless a tag in its first frame gives it.
        is_exact = file.format != "MP3" or re.search(b"Xing|Info", bytes(data[:4096]))
        if is_exact and len(samples) < file.frames:
            raise ValueError("it is cut short")
        return samples

    def __str__(self) -> str:
        return (
            f"decode_audio({self._column!r}, rate={self._rate}, mono={self._mono}, "
            f"on_error={self._on_error!r})"
        )
