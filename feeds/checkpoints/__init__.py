"""The format of a checkpoint: JSON and safetensors, so that loading one runs no code."""
