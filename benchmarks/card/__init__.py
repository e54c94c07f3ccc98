"""Builds, tests and times everything on a real card, installing nothing.

The command's own process never loads torch. Work runs in child processes, so that a hang, a crash or a poisoned CUDA
context costs one step.
"""
