"""The plain networks: the published maths, step by step, in eager NCHW PyTorch.

They are the benchmark's baseline and, in float64, the tests' answer key. They share weights with
the networks in `archs` but no code, and get neither tuning nor handicap. Each is in its family.
"""

from torch import Tensor, nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.families import family_of


class Plain(nn.Module):
    """Runs a network's weights the plain way. For `exporting`, with only what ONNX has."""

    def __init__(self, network: nn.Module, exporting: bool = False) -> None:
        super().__init__()
        family = family_of(network)
        if not (family and family.plain and family.is_published(network)):
            raise UserError("The plain baseline covers the published networks, not ablations.")
        self.network, self.steps, self.exporting = network, family.plain, exporting

    def forward(self, x: Tensor) -> Tensor:
        return self.steps(self.network, x, self.exporting)
