"""Downloads what the tests need from the Hugging Face hub, as they run with no network.

A test whose model is missing is skipped.
"""

import sys

from huggingface_hub import snapshot_download

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["*.json", "*.txt", "*.jinja", "model.safetensors"],
    "openai-community/gpt2": ["tokenizer.json"],
    "FacebookAI/roberta-base": ["tokenizer.json"],
    "google-bert/bert-base-uncased": ["tokenizer.json"],
}


def main() -> int:
    failed = False
    for model, files in MODELS.items():
        try:
            snapshot_download(model, allow_patterns=files)
        except Exception as error:
            print(f"Tests of {model} will be skipped: {error}", file=sys.stderr)
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
