"""The network of a checkpoint or an option file. BasicSR is imported only where that takes it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.config.option_file import Options
from lmlt_arch.data.download import weights_file
from lmlt_arch.weights.checkpoints import ADAPTED, read_checkpoint
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.loading import build, is_ours, names_a_family
from lmlt_arch.weights.run_records import copied_options, training_record

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Rebuilt:
    """In eval mode, frozen, not on the fast path, and ready for images of any size."""

    name: str
    network: nn.Module
    network_g: Options | None  # None where the weights say it all
    training: dict[str, Any] = field(default_factory=dict)  # what is known of its run

    @property
    def label(self) -> str:
        return f"{self.name} (adapted)" if ADAPTED in self.training else self.name


def rebuild(
    weights: Source | None, file: Source | None = None, forced: Sequence[str] = ()
) -> Rebuilt:
    """With an option file, its `network_g` decides, and `weights` stand in for its own."""
    path = None if weights is None else weights_file(weights)
    if file is not None:
        return from_options(Path(file), forced, path)
    if path is None:
        raise UserError("Name a checkpoint with --weights, or an option file with -opt.")
    checkpoint = read_checkpoint(path)
    run = path.absolute().parent.parent if path.parent.name == "models" else None
    name = path.stem if run is None else f"{run.name} {path.stem}".removesuffix(" net_g_latest")
    if is_ours(checkpoint):
        network, section = build(checkpoint.state, path), None
        if checkpoint.network_g is None:
            _warn_of_a_subclass(path, type(network).__name__)
    else:
        from lmlt_arch.weights.networks import from_record

        network, section = from_record(checkpoint), checkpoint.network_g
    training = training_record(checkpoint)
    with error_context(path):
        return Rebuilt(name, InputRange.read(training).attach(network), section, training)


def from_options(
    file: Path, forced: Sequence[str], weights: Path | None = None, trained: bool = True
) -> Rebuilt:
    from lmlt_arch.weights.networks import from_option_file

    return Rebuilt(*from_option_file(file, forced, weights, trained))


def load_network(path: Source) -> nn.Module:
    return rebuild(path).network


def _warn_of_a_subclass(weights: Path, taken_for: str) -> None:
    """A checkpoint without a record may still lie beside its run's copy of the options."""
    section = (copied_options(weights) or {}).get("network_g", {})
    if "type" in section and not names_a_family(section):
        print(
            f"Warning: these weights run as {taken_for}, but the option file in "
            f"{weights.parent.parent} names {section['type']}. To run that, pass it with -opt.",
            file=sys.stderr,
        )
