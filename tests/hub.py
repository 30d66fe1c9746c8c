"""The models that scripts/setup has downloaded."""

from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def downloaded(model, *files):
    """The model's folder. The test is skipped unless these files are in it."""
    paths = [try_to_load_from_cache(model, file) for file in files]
    if not all(isinstance(path, str) for path in paths):
        pytest.skip(f"scripts/setup has not downloaded {model}")
    return Path(paths[0]).parent
