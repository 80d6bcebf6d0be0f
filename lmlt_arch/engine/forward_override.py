"""Replaces the `forward` of one network, which keeps its class, its keys and its attributes."""

import copy
from types import CodeType
from typing import Any

from torch import nn


class ForwardOverride:
    """Python finds an attribute of the instance before a method of its class.

    Subclasses define `__call__`. It survives `copy.deepcopy`, pickling and `DataParallel`.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.replaced = vars(network).get("forward")  # usually None, for the class's method

    @property
    def __code__(self) -> CodeType:
        """`torch.export` asks where a forward was written."""
        return type(self.network).forward.__code__

    def attributes(self) -> dict[str, Any]:
        return {"forward": self, "_replicate_for_data_parallel": self.replicate}

    def install(self) -> None:
        vars(self.network).update(self.attributes())

    def own_forward(self, *arguments: Any, **settings: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*arguments, **settings)
        return type(self.network).forward(self.network, *arguments, **settings)

    def replicate(self) -> nn.Module:
        """Otherwise the replica on each GPU would call the original."""
        replica = type(self.network)._replicate_for_data_parallel(self.network)
        self.for_replica(replica).install()
        return replica

    def for_replica(self, replica: nn.Module) -> "ForwardOverride":
        override = copy.copy(self)
        override.network = replica
        if isinstance(self.replaced, ForwardOverride):
            override.replaced = self.replaced.for_replica(replica)
        return override
