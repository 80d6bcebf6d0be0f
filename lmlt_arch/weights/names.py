"""The weights that have a name: the authors', which are downloaded, and ours, which we ship."""

from pathlib import Path

from lmlt_arch.common.download import Source

WEIGHTS_FOLDER = Path("experiments", "pretrained_models")

_REPOSITORIES = {
    "LMLT": "jwgdmkj/LMLT/8602015ffb97300afd72c6ec3de9c89691e69a88/experiments/pretrained_model",
    "ESCANet": "seanko29/ESPANet/f814bbe4fcd4591ba556e7e0b634c6935737986a/options/train",
}
_CHECKPOINTS = {
    "LMLT_Base_x2": ("LMLT_base_x2_new.pth", "2ae1d52619442451989935c224f27e78eae35b87"),
    "LMLT_Base_x3": ("LMLT_base_x3_new.pth", "34c5bec5d17616fdd9c6ef38558715cfbc9ef595"),
    "LMLT_Base_x4": ("LMLT_base_x4_new.pth", "761284bf29795405627ab6c23ef963e332ac8341"),
    "LMLT_Large_x2": ("LMLT_large_x2_new.pth", "b497d6b44ab49ba3fc4cb1dd55c1c192381c038d"),
    "LMLT_Large_x3": ("LMLT_large_x3_new.pth", "bb5474c2140db3a27e9085970915a44a0c76b1bb"),
    "LMLT_Large_x4": ("LMLT_large_x4_new.pth", "74a2e975a4058ed6e410834a0cdc7b30dcdcad3e"),
    "LMLT_Tiny_x2": ("LMLT_tiny_x2.pth", "ebbc95761142f0aa9049032155b0782564f3d433"),
    "LMLT_Tiny_x3": ("LMLT_tiny_x3_new.pth", "bfa8c58c2f95756948f1c0674f70db74a84e391d"),
    "LMLT_Tiny_x4": ("LMLT_tiny_x4_new.pth", "6b346e497b3ef7875c5e67fe100fac21e4b921be"),
    "ESCANet_Base_x3": ("ESPANet_x3.pth", "878d9405172f85267772ffab746e67dccda485a2"),
}
WEIGHTS = {
    name: Source(
        f"https://raw.githubusercontent.com/{_REPOSITORIES[name.partition('_')[0]]}/{file}",
        f"git:{blob}",
    )
    for name, (file, blob) in _CHECKPOINTS.items()
}

PHOTO = {2: "LMLT_Tiny_photo_x2", 4: "LMLT_Tiny_photo_x4"}  # by scale
SHARP = {2: "LMLT_Tiny_sharp_x2", 4: "LMLT_Tiny_sharp_x4"}
DRAWING = {2: "LMLT_Tiny_drawing_x2", 4: "LMLT_Tiny_drawing_x4"}
DEFAULT_SCALE = 4
# The default share of the sharp weights. Invented texture flickers, and is no measurement.
STILL_DETAIL = 1.0
MOVING_DETAIL = 0.5
MEASURED_DETAIL = 0.0
# Of these we ship only the last layer. The value is the authors' file that has the other layers.
BODIES = {f"ESCANet_Base_x{scale}": "ESCANet_Base_x3" for scale in (2, 4)}
OWN = (*PHOTO.values(), *SHARP.values(), *DRAWING.values(), *BODIES)
NAMES = (*WEIGHTS, *OWN)


def shipped_file(name: str) -> Path:
    stem = f"{name}_last_layer" if name in BODIES else name
    return Path(__file__).with_name("shipped") / f"{stem}.safetensors"
