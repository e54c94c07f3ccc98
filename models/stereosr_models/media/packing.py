"""What a file's own tags say about its views."""

from typing import NamedTuple

SEPARATE = "separate"
"""The layout of a file that holds each view whole: an MPO's pictures, or a video's tracks or layers."""


class Packing(NamedTuple):
    layout: str
    """One of `forms.LAYOUTS`, or `SEPARATE`."""
    right_first: bool = False
