import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A bar that shows only on a terminal, only for long work, and leaves nothing behind."""
    return tqdm(items, disable=None, delay=1, leave=False, **options)


@contextlib.contextmanager
def counting(unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step, with the number of steps in all."""
    with progress_bar(unit=unit) as bar:

        def step(total: int) -> None:
            bar.total = total or None
            bar.update()

        yield step
