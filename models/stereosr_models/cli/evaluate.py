"""Score weights on a dataset as the papers do: PSNR and SSIM, for the pair and for the left view."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from stereosr_models.cli.options import add_ensemble, say

_MOST_WARNINGS = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET", help="a folder of stereo pairs, in any usual layout")
    add_ensemble(parser, precision="fp32")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the scores as JSON")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="also write crops: bicubic, result and truth")


def run(arguments: Namespace) -> int:
    from stereosr_models.checkpoints.published import DEFAULT_NAME
    from stereosr_models.data.scenes import find_scenes
    from stereosr_models.ensemble import Ensemble
    from stereosr_models.evaluation import evaluate_scenes
    from stereosr_models.evaluation.comparison import write_comparison
    from stereosr_models.files import Inputs, atomic_write

    weights = arguments.weights or [DEFAULT_NAME]
    ensemble = Ensemble(weights, arguments.scale, arguments.flips, arguments.device, arguments.precision)
    scenes = find_scenes(arguments.dataset, ensemble.scale)
    inputs = Inputs([*map(Path, weights), *(path for scene in scenes for path in scene.files())])
    for output in filter(None, (arguments.json, arguments.picture)):
        inputs.check_output(output)

    evaluation = evaluate_scenes(scenes, ensemble)
    print(evaluation)
    for warning in evaluation.warnings[:_MOST_WARNINGS]:
        say("warning", warning)
    if len(evaluation.warnings) > _MOST_WARNINGS:
        say("warning", f"{len(evaluation.warnings) - _MOST_WARNINGS} more files do not match; --json lists them")
    if arguments.json:
        record = evaluation.as_json() | {"weights": weights, "flips": arguments.flips, "precision": arguments.precision}
        with atomic_write(arguments.json) as file:
            file.write(json.dumps(record, indent=1).encode())
    if arguments.picture:
        write_comparison(evaluation.crops, arguments.picture)
    return 0
