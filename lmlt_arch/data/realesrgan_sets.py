"""Checks BasicSR's Real-ESRGAN data sets, which would meet a bad file only during the run."""

import os
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError, first_few
from lmlt_arch.data.lists import listed_keys, listed_lines
from lmlt_arch.data.readers import FolderReader, Header, lmdb_headers
from lmlt_arch.images.formats import is_image

REALESRGAN_SETS = ("RealESRGANDataset", "RealESRGANPairedDataset")


def build_realesrgan_set(kind: type, section: dict[str, Any]) -> Any:
    in_lmdb = section["io_backend"]["type"] == "lmdb"
    listed = section.get("meta_info")
    if "meta_info_file" in section:
        raise UserError(f"{section['type']} ignores meta_info_file. Name the list as meta_info.")
    with tempfile.TemporaryDirectory() as folder:
        changes = {}
        if listed and not in_lmdb:  # it would take a comment or an empty line for a file's name
            root = Path(section.get("dataroot_gt", ""))
            lines = listed_lines(Path(listed), lambda line: (root / line.split(", ")[0]).is_file())
            changes["meta_info"] = os.path.join(folder, "list.txt")
            Path(changes["meta_info"]).write_text("\n".join(lines))
        dataset = kind(deepcopy(section) | changes)
    roots = [Path(section[key]) for key in ("dataroot_gt", "dataroot_lq") if key in section]
    if listed and in_lmdb:  # it would take the whole LMDB
        wanted = set(listed_keys(roots[0], Path(listed)))
        dataset.paths = [entry for entry in dataset.paths if _keys(entry)[0] in wanted]
    if section["io_backend"]["type"] != "memcached":
        entries = [_keys(entry) for entry in dataset.paths]
        sizes = (
            [lmdb_headers(root) for root in roots] if in_lmdb else [_headers(entries, listed)] * 2
        )
        for entry in entries:
            gt = sizes[0].get(entry[0])
            lq = sizes[-1].get(entry[-1])
            if len(entry) == 2 and gt and lq:
                _check_pair(entry, gt, lq, section)
    return dataset


def _keys(entry: Any) -> list[str]:
    return [entry["gt_path"], entry["lq_path"]] if isinstance(entry, dict) else [entry]


def _headers(entries: list[list[str]], listed: str | None) -> dict[str, Header | None]:
    files = [file for entry in entries for file in entry]
    missing = [file for file in files if not os.path.isfile(file)]
    if missing:
        raise UserError(
            f"{listed or 'The data set'} lists {first_few(missing)}, but there is no such file."
        )
    # OpenCV reads further formats, whose sizes stay unchecked.
    return {file: FolderReader(Path()).header(file) for file in files if is_image(Path(file).name)}


def _check_pair(names: list[str], gt: Header, lq: Header, section: dict[str, Any]) -> None:
    scale = section["scale"]
    if gt[:2] != (lq.height * scale, lq.width * scale):
        raise UserError(
            f"scale is {scale}, but {names[0]} is {gt.width}x{gt.height} "
            f"and its input {names[1]} is {lq.width}x{lq.height}."
        )
    if section["phase"] == "train" and min(gt[:2]) < section.get("gt_size", 0):
        raise UserError(f"gt_size {section['gt_size']} is larger than {names[0]}.")
