"""The baseline: the same mathematics in plain PyTorch, written the way the released networks are."""
