"""Downloads what the tests need from the Hugging Face hub, as they run with no network.

A test whose model is missing is skipped.
"""

import sys

from huggingface_hub import snapshot_download

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
FILES = ["*.json", "*.txt", "*.jinja", "model.safetensors"]


def main() -> int:
    failed = False
    for model in MODELS:
        try:
            snapshot_download(model, allow_patterns=FILES)
        except Exception as error:
            print(f"Tests of {model} will be skipped: {error}", file=sys.stderr)
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
