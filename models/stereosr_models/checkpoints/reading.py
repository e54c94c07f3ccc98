"""Reads the tensors of a checkpoint file without running anything in it."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stereosr_models.checkpoints.own_format import Contents, NewerFormatError, decode

WRAPPERS = ("params_ema", "params", "state_dict")
"""The keys under which trainers keep their weights, the preferred one first."""

_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


class CheckpointError(ValueError):
    """Weights cannot be found, fetched, read or used."""


def read_checkpoint(path: Path) -> Contents:
    """What a PyTorch or safetensors file holds, with the weights freed of a trainer's wrapper key and prefixes."""
    contents = _read(path)
    content: Any = contents.weights
    if isinstance(content, dict):
        content = next((content[key] for key in WRAPPERS if isinstance(content.get(key), dict)), content)
    entries = content.items() if isinstance(content, dict) else ()
    tensors = {_WRAPPER_PREFIXES.sub("", str(key)): value for key, value in entries if isinstance(value, Tensor)}
    if not tensors:
        raise CheckpointError(f"{path} holds no state dict, neither at its top level nor under {', '.join(WRAPPERS)}")
    return contents._replace(weights=tensors)


def _read(path: Path) -> Contents:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        # A safetensors file starts with the length of its JSON header.
        start = file.read(9)
        file.seek(0)
        try:
            if start[8:] == b"{":
                return decode(path)
            if start.startswith(b"PK"):
                _check_archive(path)
            return Contents(torch.load(file, map_location="cpu", weights_only=True), None, {}, {})
        except Exception as error:  # The decoders fail on damaged bytes with errors of nearly any type.
            raise CheckpointError(f"{path} {_explain(error)}") from error


def _check_archive(path: Path) -> None:
    """torch.load ignores checksums, so it would read a flipped bit as another weight."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:  # torch.save can be told to write none.
                archive.read(member)


def _explain(error: Exception) -> str:
    if isinstance(error, NewerFormatError):
        return str(error)
    if not isinstance(error, pickle.UnpicklingError):
        reason = str(error).partition("\n")[0] or "it ends early"
        return f"is damaged or not a checkpoint: {reason}"
    if code := re.search(r"GLOBAL (\S+)", str(error)):
        return f"holds pickled code ({code[1]}), which is never run; save the model's state_dict() instead"
    return "is damaged or not a checkpoint"
