"""Turns an op's definition into a torch operator: argument checks, registration, autograd and the GPU self-check."""
