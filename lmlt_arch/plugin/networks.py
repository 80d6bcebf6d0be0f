"""Any registered network, from an option file, ready for images of any size."""

import copy
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from lmlt_arch.common.errors import UserError
from lmlt_arch.plugin.options.components import build_network
from lmlt_arch.plugin.options.option_file import Options, read_option_file
from lmlt_arch.plugin.options.schema import Component, Count, Open, Paths, explain
from lmlt_arch.plugin.preflight.check_network import check_scale, check_weights, missing_weights
from lmlt_arch.plugin.preflight.plan import naming

SWINIR_LIGHT = {
    "type": "SwinIR",
    "img_size": 64,
    "window_size": 8,
    "depths": [6] * 4,
    "embed_dim": 60,
    "num_heads": [6] * 4,
    "mlp_ratio": 2,
    "upsampler": "pixelshuffledirect",
}


class _NetworkOptions(Open):
    name: str | None = None
    scale: Count
    network_g: Component
    path: Paths = Paths()


def any_size(network: nn.Module, section: Options) -> nn.Module:
    """SwinIR takes only whole windows. BasicSR pads for it in the model class, not the network."""
    if not (window := section.get("window_size")):
        return network

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        h, w = x.shape[-2:]
        mode = "reflect" if min(h, w) >= window else "replicate"
        padded = F.pad(x, (0, -w % window, 0, -h % window), mode)
        output = type(network).forward(self, padded)
        scale = output.shape[-1] // padded.shape[-1]
        return output[..., : h * scale, : w * scale]

    twin = copy.copy(network)
    twin.__class__ = type(type(network).__name__, (type(network),), {"forward": forward})
    return twin


def swinir_light(scale: int) -> nn.Module:
    return any_size(build_network(SWINIR_LIGHT | {"upscale": scale}), SWINIR_LIGHT).eval()


def from_option_file(
    file: Path, forced: Sequence[str], trained: bool
) -> tuple[str, nn.Module, int]:
    """The name, network and scale. With `trained`, it holds the file's weights or its run's."""
    written = read_option_file(file, forced)
    with naming(file):
        try:
            opt = _NetworkOptions.model_validate(written).model_dump()
        except ValidationError as error:
            raise UserError(explain(error)) from None
        name, path = opt["name"] or file.stem, opt["path"]
        opt |= {"is_train": False, "datasets": {}}
        network = build_network(opt["network_g"])
        check_scale(network, opt)
        if trained:
            own = Path("experiments", name, "models", "net_g_latest.pth")
            path["pretrain_network_g"] = str(Path(path["pretrain_network_g"] or own).expanduser())
            if missing := missing_weights(opt):
                raise UserError(missing[0])
            network.load_state_dict(check_weights(network, opt, []))
    return name, any_size(network, opt["network_g"]).eval().requires_grad_(False), opt["scale"]
