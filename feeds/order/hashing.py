"""64-bit hashes of numbers and of bytes. Trained models rely on them, so they never change."""

import numpy as np

from feeds.order.arrays import Array, offsets_of, ranges

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
WHOLE, FRACTION, BYTES, NULL = range(1, 5)  # each kind of value has a key of its own


def of_integers(values: Array, seed: int) -> Array:
    words = values.astype(np.uint64)
    words ^= _key(seed, WHOLE)
    return _mixed(words)


def of_floats(values: Array, seed: int) -> Array:
    """A whole number has the hash of that integer, and NaN that of null."""
    wide = values.astype(np.float64)
    hashes = _mixed(wide.view(np.uint64) ^ _key(seed, FRACTION))
    is_whole = (wide == np.floor(wide)) & (np.abs(wide) < 2.0**63)
    hashes[is_whole] = of_integers(wide[is_whole].astype(np.int64), seed)
    hashes[np.isnan(wide)] = of_null(seed)
    return hashes


def of_bytes(data: Array, bounds: Array, seed: int) -> Array:
    """Of each `data[bounds[i]:bounds[i + 1]]`: a sum of its words, mixed with their places."""
    lengths, key = np.diff(bounds), _key(seed, BYTES)
    counts = (lengths + 7) // 8
    places, firsts = ranges(np.zeros_like(counts), counts), offsets_of(counts)
    padded = np.append(data, np.zeros(8, np.uint8))
    at_every_byte = np.ndarray(len(data) + 1, "<u8", padded, strides=(1,))
    words = at_every_byte[np.repeat(bounds[:-1], counts) + 8 * places]
    short = np.flatnonzero(lengths & 7)
    words[firsts[short + 1] - 1] &= (1 << 8 * (lengths[short] & 7)).astype(np.uint64) - 1
    words ^= _mixed(key + np.arange(counts.max(initial=0), dtype=np.uint64) * GOLDEN)[places]
    sums = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(_mixed(words), out=sums[1:])
    return _mixed((np.diff(sums[firsts]) + lengths.astype(np.uint64) * GOLDEN) ^ key)


def of_null(seed: int) -> np.uint64:
    return _key(seed, NULL)


def _key(seed: int, kind: int) -> np.uint64:
    key: np.uint64 = _mixed(_mixed(np.array([seed], np.uint64)) + np.array([kind], "u8") * GOLDEN)[
        0
    ]
    return key


def _mixed(words: Array) -> Array:
    """SplitMix64's last step, in place."""
    words ^= words >> 30
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> 27
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> 31
    return words
