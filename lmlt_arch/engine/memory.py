"""Measures the memory that a device has free, and the memory that a computation takes."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lmlt_arch.common.memory import free_host_bytes

# Of the free memory. The rest is for the allocator's gaps and the libraries' workspaces.
USABLE_SHARE = 0.85


def free_bytes(device: torch.device) -> float:
    """Returns how much more this process can allocate.

    When a GPU is full, Windows raises no error and moves on to the host's memory, which is many
    times slower. So whatever should fit is sized by this figure beforehand.
    """
    if device.type != "cuda":
        return free_host_bytes()
    index = torch.cuda.current_device() if device.index is None else device.index
    unused, total = torch.cuda.mem_get_info(index)
    allowed = torch.cuda.get_per_process_memory_fraction(index) * total
    within_reach = min(unused + torch.cuda.memory_reserved(index), allowed)
    return within_reach - torch.cuda.memory_allocated(index)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors among an operator's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of the tensors that operators return, until they are freed."""

    def __init__(self, report: Callable[[int], None]) -> None:
        super().__init__()
        self.report = report
        self.sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args)}
        result = func(*args, **(kwargs or {}))
        storages = [tensor.untyped_storage() for tensor in tensors_in(result)]
        for storage in storages:
            address = storage.data_ptr()
            if address not in given:  # else a view, or done in place
                self.sizes[address] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, address, None)
                self.report(sum(self.sizes.values()))
        return result
