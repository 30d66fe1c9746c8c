"""The global random generators of one process: torch's, its GPU's, numpy's and Python's."""

import random
import zlib
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "numpy": np.random.get_state(legacy=False),
        "python": np.array(random.getstate()[1], np.uint32),
        "python_gauss": random.getstate()[2],
    }


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    np.random.set_state(state["numpy"])
    random.setstate((random.Random.VERSION, tuple(state["python"].tolist()), state["python_gauss"]))


def seed_new_rank(state: dict[str, Any], rank: int) -> None:
    """Gives a rank that had no state its own, which follows from another rank's."""
    entropy = [zlib.crc32(state["torch"].numpy().tobytes()), rank]
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
