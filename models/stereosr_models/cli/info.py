"""Show which back end runs on each device, and why."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """This command has none."""


def run(arguments: Namespace) -> int:
    import torch

    from stereosr_kernels import __version__
    from stereosr_models import devices
    from stereosr_models.checkpoints.published import cache_folder

    print(f"stereosr {__version__}, torch {torch.__version__}")
    for device, description in devices.back_ends().items():
        print(f"{device}: {description}")
    print(f"default device: {devices.default_device()}")
    print(f"downloaded weights: {cache_folder()}")
    return 0
