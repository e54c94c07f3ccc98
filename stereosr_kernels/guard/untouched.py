"""The guard's short cut: layers that passed its check, and have not been touched since, pass again."""

from collections.abc import Sequence
from operator import attrgetter

from torch import nn

from stereosr_kernels.torch_internals import dict_version, own_parameters, registries

_shape = attrgetter("shape")


class Untouched:
    """The versions of some layers' dictionaries. Reading every entry would slow a small network by 8%."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers
        found = [registry for layer in layers for registry in registries(layer)]
        self._filled, self._empty = (
            [entries for entries in found if entries],
            [entries for entries in found if not entries],
        )
        # `.data` can be given another shape. The ops check those of vectors and 1x1 weights themselves.
        parameters = (p for layer in layers for p in own_parameters(layer).values())
        self._weights = [p for p in parameters if p is not None and p.dim() > 1 and p.shape[2:] != (1, 1)]
        self._marks = self._read_marks()

    def _read_marks(self) -> list[object]:
        return [
            *map(type, self._layers),
            *map(dict_version, map(vars, self._layers)),
            *map(dict_version, self._filled),
            *map(_shape, self._weights),
        ]

    def holds(self) -> bool:
        return not any(self._empty) and self._read_marks() == self._marks
