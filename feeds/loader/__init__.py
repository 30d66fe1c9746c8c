"""A rank's end: its share of each round, as steps and then as tensors."""
