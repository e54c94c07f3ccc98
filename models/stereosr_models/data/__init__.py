"""Datasets of stereo pairs, for scoring and for training."""
