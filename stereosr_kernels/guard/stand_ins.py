"""Classes that compute what another one does, only faster."""

import functools
from typing import Any


class StandIn(type):
    """Makes a class with a `_stands_for` attribute equal to that class.

    thop, ptflops and much initialisation code look a layer up by `type(layer)`, and would pass a subclass over.
    """

    def __eq__(cls, other: object) -> bool:
        return _meant(cls) is (_meant(other) if isinstance(other, StandIn) else other)

    def __hash__(cls) -> int:
        return type.__hash__(_meant(cls))


def _meant(kind: type) -> type:
    return vars(kind).get("_stands_for", kind)


@functools.cache
def stand_in_metaclass(metaclass: Any) -> Any:
    return StandIn if issubclass(StandIn, metaclass) else type("StandIn", (StandIn, metaclass), {})


def original_class(module: Any) -> Any:
    """A module's class, or the one that it had before `fuse`."""
    return vars(type(module)).get("_original_class", type(module))
