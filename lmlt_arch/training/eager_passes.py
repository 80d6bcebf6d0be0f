"""Passes through our training step that the dry run makes only to measure or compare something."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lmlt_arch.engine.devices import in_eval_mode
from lmlt_arch.models.sr_model import SRModel, forward_losses


class _Reached(BaseException):
    """It is no `Exception`, so that a step of the user's own cannot catch it."""


def reaches_our_step(model: Any, iteration: int) -> bool:
    """Runs the model's step until it asks for micro-batches. A step of its own runs to its end."""

    def stop() -> None:
        raise _Reached

    model.micro_batches = stop
    try:
        model.optimize_parameters(iteration)
    except _Reached:
        return True
    finally:
        del model.micro_batches
    return False


def trained_networks(model: SRModel) -> dict[str, nn.Module]:
    """Returns the generator and any discriminator, without DDP, by the name of their attribute."""
    names = [name for name in ("net_g", "net_d") if hasattr(model, name)]
    return {name: model.get_bare_model(getattr(model, name)) for name in names}


@contextmanager
def local_eager_step(model: SRModel, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Makes the step eager, unscaled and local to this process, and drops its gradients after."""
    networks = trained_networks(model)
    changes: dict[str, Any] = {
        **networks,
        "forward_losses": forward_losses,
        "scaler": torch.GradScaler(model.device.type, enabled=False),
        "dtype": dtype or model.dtype,
    }
    attributes: Any = vars(model)
    before = {name: attributes[name] for name in changes}
    attributes.update(changes)
    try:
        yield
    finally:
        attributes.update(before)
        for network in networks.values():
            network.zero_grad()


def gradients_of(model: SRModel) -> dict[str, Tensor]:
    return {
        f"{label}.{name}": weight.grad
        for label, network in trained_networks(model).items()
        for name, weight in network.named_parameters()
        if weight.grad is not None
    }


def draws_at_random(network: nn.Module, images: Tensor) -> bool:
    """Whether its forward takes random numbers, as dropout does."""

    def state() -> Tensor:
        return torch.cuda.get_rng_state(images.device) if images.is_cuda else torch.get_rng_state()

    before = state()
    with torch.no_grad():
        network(images[:2])
    return not torch.equal(before, state())


def without_dropout(network: nn.Module, images: Tensor) -> AbstractContextManager[object]:
    """Puts a network that draws random numbers into eval mode, so that two passes can be equal."""
    return in_eval_mode(network) if draws_at_random(network, images) else nullcontext()
