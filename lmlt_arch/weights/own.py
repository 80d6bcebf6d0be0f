"""The weights of our own, which come with the package. docs/weights.md tells of each."""

from pathlib import Path

FOLDER = Path(__file__).with_name("shipped")
PHOTO = {2: "LMLT_Tiny_photo_x2", 4: "LMLT_Tiny_photo_x4"}  # by scale
DEFAULT_SCALE = 4
# Of these we ship the last layer, and name the authors' file that has the rest.
BODIES = {f"ESCANet_Base_x{scale}": "ESCANet_Base_x3" for scale in (2, 4)}
OWN = (*PHOTO.values(), *BODIES)


def shipped_file(name: str) -> Path:
    return FOLDER / f"{name}{'_last_layer' * (name in BODIES)}.safetensors"
