"""The project's own file format: safetensors, with one JSON record under the metadata key "stereosr".

Version 1's record holds `format`, `architecture`, `training` (a run's facts, or empty) and `crc32`, taken over each
tensor's name and bytes in order of name. Weights have the released keys, and a run's tensors the prefix "training.".
Every later release must open every earlier version.
"""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

VERSION = 1
_KEY, _TRAINING = "stereosr", "training."


class Contents(NamedTuple):
    weights: dict[str, Tensor]
    architecture: dict[str, Any] | None
    training: dict[str, Any]
    training_tensors: dict[str, Tensor]


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(
            tensors[name].flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode(), checksum)
        )
    return checksum


def encode(contents: Contents) -> bytes:
    named = contents.weights | {_TRAINING + name: value for name, value in contents.training_tensors.items()}
    tensors = {
        name: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in named.items()
    }
    record = {"format": VERSION, "architecture": contents.architecture, "training": contents.training}
    return safetensors.torch.save(tensors, {_KEY: json.dumps(record | {"crc32": _checksum(tensors)})})


def decode(path: Path) -> Contents:
    """Any safetensors file. One that others wrote has weights only."""
    with safetensors.safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in names}  # Else they would map the file.
    if _KEY not in metadata:
        return Contents(tensors, None, {}, {})
    record = json.loads(metadata[_KEY])
    if record["format"] > VERSION:
        raise NewerFormatError(f"has format version {record['format']}, which needs a newer stereosr")
    if record["crc32"] != _checksum(tensors):
        raise ValueError("its checksum does not match")
    training = {name.removeprefix(_TRAINING): tensors.pop(name) for name in list(tensors) if name.startswith(_TRAINING)}
    return Contents(tensors, record["architecture"], record["training"], training)


class NewerFormatError(ValueError):
    pass
