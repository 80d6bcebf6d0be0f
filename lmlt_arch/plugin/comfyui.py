"""Plans the files that let ComfyUI run our networks: a custom node, and the shipped weights."""

from dataclasses import replace
from pathlib import Path

from lmlt_arch.plugin.bundling import PACKAGE_FOLDER, Bundle, Source, own_source
from lmlt_arch.weights.names import DRAWING, PHOTO, SHARP, shipped_file

NODE_FOLDER = Path("custom_nodes", "lmlt-arch")
MODELS_FOLDER = Path("models", "upscale_models")


def comfyui_folder(path: Path) -> Path | None:
    """Returns the folder that holds custom_nodes/. The portable build has it one level down."""
    places = (path, path / "ComfyUI", *([path.parent] if path.name == "custom_nodes" else []))
    return next((place for place in places if (place / "custom_nodes").is_dir()), None)


def comfyui_files(folder: Path) -> dict[Path, str | bytes]:
    bundle = Bundle(_find)
    bundle.add(replace(own_source("lmlt_arch.plugin.comfyui_node"), name="", is_package=True))
    node = folder / NODE_FOLDER
    files: dict[Path, str | bytes] = {node / path: text for path, text in bundle.files.items()}
    for weights in map(shipped_file, (*SHARP.values(), *PHOTO.values(), *DRAWING.values())):
        files[folder / MODELS_FOLDER / weights.name] = weights.read_bytes()
    files[node / "NOTICE_OF_THE_WEIGHTS"] = weights.with_name("NOTICE").read_bytes()
    return files


def _find(name: str, _: Source) -> Source | None:
    top, *rest = name.split(".")
    is_ours = top == "lmlt_arch" and PACKAGE_FOLDER.joinpath(*rest).with_suffix(".py").is_file()
    return own_source(name) if is_ours else None
