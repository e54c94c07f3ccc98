"""Write weights in the released layout or as safetensors, averaging them if there are several."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", nargs="+", metavar="WEIGHTS", help="checkpoints of one architecture, or a published name")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help=".safetensors, or else the released layout")


def run(arguments: Namespace) -> int:
    from stereosr_models.checkpoints import load, writing

    if arguments.output.exists():
        raise ValueError(f"{arguments.output} exists, and weights are never overwritten; choose another name")
    model = writing.average([load(source) for source in arguments.weights])
    (writing.save if arguments.output.suffix == ".safetensors" else writing.save_released)(model, arguments.output)
    print(arguments.output)
    return 0
