"""The processes that share a run: one, or those that torchrun started."""

import contextlib
import datetime
import os
import signal
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stereosr_models import devices


class Group(NamedTuple):
    rank: int
    size: int
    local_size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, batch: int) -> range:
        """This process's places in the global batch, which need not divide evenly."""
        return range(batch * self.rank // self.size, batch * (self.rank + 1) // self.size)

    def add_up(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)

    def from_leader(self, value: object) -> object:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]


@contextlib.contextmanager
def join(device_name: str) -> Iterator[Group]:
    device, size = devices.choose_device(device_name), int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1:
        yield Group(0, 1, 1, device)
        return
    if device.type == "cuda":
        device = devices.choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    # The others wait while the leader validates.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=datetime.timedelta(hours=2))
    try:
        yield Group(dist.get_rank(), size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), device)
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into an event, so that the run can stop between two steps."""
    requested, previous = threading.Event(), {}
    if threading.current_thread() is threading.main_thread():
        previous = {
            number: signal.signal(number, lambda *_: requested.set()) for number in (signal.SIGINT, signal.SIGTERM)
        }
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
