from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A bar that shows only on a terminal, only for long work, and leaves nothing behind."""
    return tqdm(items, disable=None, delay=1, leave=False, **options)
