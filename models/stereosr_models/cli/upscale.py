"""Enlarge a stereo pair, and write each view to DIR/<input stem>.png."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("left", type=Path, metavar="LEFT", help="the left view")
    parser.add_argument("right", type=Path, metavar="RIGHT", help="the right view")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to")
    parser.add_argument(
        "--weights",
        default="cvhssr-t",
        metavar="FILE_OR_NAME",
        help="a checkpoint, or published weights to download: cvhssr-t (default) or cvhssr-s",
    )
    parser.add_argument("--scale", type=int, metavar="N", help="2 or 4 (default: the checkpoint's own, else 4)")


def run(arguments: Namespace) -> None:
    from stereosr_models import devices, load, pictures, upscaling

    pair = upscaling.read_pair(arguments.left, arguments.right)
    paths = upscaling.output_paths(arguments.left, arguments.right, arguments.output)
    model = load(arguments.weights, arguments.scale).to(devices.default_device())
    # Both views are checked before either is written.
    images = [pictures.to_image(picture) for picture in upscaling.upscale_pair(model, *pair)]
    for image, path in zip(images, paths, strict=True):
        pictures.write_png(image, path)
        print(path)
