"""The plain networks: the published maths, step by step, in eager NCHW PyTorch.

They are the benchmark's baseline and, in float64, the tests' answer key. They share weights with
the networks in `archs` but no code, and get neither tuning nor handicap. Each is in its family.
"""

from torch import Tensor, nn

from lmlt_arch.families import family_of_class


class Plain(nn.Module):
    """Runs a network's weights the plain way. With `exporting`, it uses only ONNX's operators.

    What no paper of ours describes, such as a variant or a subclass, runs its own forward.
    """

    def __init__(self, network: nn.Module, exporting: bool = False) -> None:
        super().__init__()
        family = family_of_class(type(network))
        self.steps = family.plain if family and family.is_published(network) else None
        self.network = network
        self.exporting = exporting

    def forward(self, x: Tensor) -> Tensor:
        return self.steps(self.network, x, self.exporting) if self.steps else self.network(x)
