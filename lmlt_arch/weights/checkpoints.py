"""Reads checkpoints in every usual wrapping, without running code from them."""

import hashlib
import io
import json
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError, as_user_error, first_few, first_line, suggestion
from lmlt_arch.families import is_family_name, recognise
from lmlt_arch.families.sizes import VARIANT_KEY, StateDict
from lmlt_arch.weights.entries import (
    NETWORK_KEY,
    RECORD_KEY,
    TRAINING_KEY,
    bare_key,
    decode_record,
    record_in,
    without_counters,
)
from lmlt_arch.weights.limits import check_limits
from lmlt_arch.weights.migration import migrated_training_record

KEYS = ("params_ema", "params", "state_dict")  # in order of preference
_OTHER_KEYS = ("params-ema", "model_state_dict", "model", "net")  # which spandrel knows too
ADAPTED = "adapted"  # in `training`: what `basicsr adapt` started from
STARTED_FROM = "started_from"  # in `training`: the run's first `weights`, and their `digest`


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: StateDict
    key: str | None  # that the weights came from, or None for a bare state dict
    network_g: dict[str, Any] | None  # as it was trained. Older files, and other people's, lack it
    training: dict[str, Any]


def read_file(path: Path) -> dict[str, Any]:
    """Returns the content of a checkpoint or a training state."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    runtime = _runtime_of(path)
    if runtime:
        raise UserError(
            f"{path} is an {runtime} model, and not a PyTorch checkpoint. Take the .pth or "
            ".safetensors file that it was exported from, or run it in a program such as chaiNNer."
        )
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        if zipfile.is_zipfile(path):  # torch does not compare the archive's checksums
            with zipfile.ZipFile(path) as archive:
                corrupt = archive.testzip()
                if corrupt and archive.getinfo(corrupt).CRC:
                    raise ValueError("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not a checkpoint of plain tensors. Pickled code is never loaded."
        ) from None
    except Exception as error:  # corruption can surface as nearly any exception
        cause = first_line(error).partition(". ")[0]
        raise UserError(f"{path} is corrupt, or is not a checkpoint ({cause}).") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint.")
    return content


def _runtime_of(path: Path) -> str | None:
    """Returns the runtime that this file was exported for, if its name shows one."""
    suffix = path.suffix.lower()
    if suffix == ".bin" and path.with_suffix(".param").is_file():  # PyTorch's are .bin too
        return "ncnn"
    return {".onnx": "ONNX", ".param": "ncnn"}.get(suffix)


def _read_safetensors(path: Path) -> dict[str, Any]:
    tensors = safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        texts = file.metadata() or {}
    # Another program may keep plain words under such a name.
    keys = [key for key in (NETWORK_KEY, TRAINING_KEY) if texts.get(key, "").startswith("{")]
    return tensors | {key: json.loads(texts[key]) for key in keys}


def encode_checkpoint(
    state: StateDict, path: Path, training: dict[str, Any], network_g: dict[str, Any] | None = None
) -> bytes:
    """Encodes as .pth or .safetensors. A .pth has the weights under both of BasicSR's keys."""
    state = {key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}
    data = {k: v for k, v in ((NETWORK_KEY, network_g), (TRAINING_KEY, training)) if v}
    if path.suffix.lower() == ".safetensors":
        texts = {key: json.dumps(value, default=str) for key, value in data.items()}
        if needs_record(state, data):  # hosts of spandrel drop the metadata
            encoded = json.dumps(data, default=str).encode()
            state[RECORD_KEY] = torch.tensor(list(encoded), dtype=torch.uint8)
        return safetensors.torch.save(state, texts or None)
    state = with_record(state, data)
    buffer = io.BytesIO()
    torch.save({"params": state, "params_ema": state} | data, buffer)
    return buffer.getvalue()


def needs_record(state: StateDict, record: dict[str, Any]) -> bool:
    """Whether the keys pass for a plain network of ours, in spite of a subclass, mean or std."""
    kind = (record.get(NETWORK_KEY) or {}).get("type")
    training = record.get(TRAINING_KEY, {})
    is_other = (kind and not is_family_name(kind)) or training.get("mean") or training.get("std")
    return bool(is_other and recognise(state))


def with_record(state: StateDict, record: dict[str, Any]) -> StateDict:
    """Puts a needed record into torch's metadata of the state dict, where it adds no key."""
    if not needs_record(state, record):
        return state
    marked = OrderedDict(state)
    vars(marked)["_metadata"] = {"": {RECORD_KEY: record}}
    return marked


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """Reads the weights under `key`, or else under the first of `KEYS` that the file has."""
    return checkpoint_in(read_file(path), path, key)


def checkpoint_in(content: dict[str, Any], path: Path, key: str | None = None) -> Checkpoint:
    """As `read_checkpoint`, for the content of a file that is already read."""
    as_read = content  # a copy of a bare state dict lacks its metadata
    content = dict(content)
    if RECORD_KEY in content:
        with as_user_error(f"{path} has a corrupt {RECORD_KEY}"):
            content |= decode_record(content.pop(RECORD_KEY))
    network_g, training = (_take_data(content, name) for name in (NETWORK_KEY, TRAINING_KEY))
    sets = [str(name) for name, value in content.items() if isinstance(value, dict)]
    if key is None:
        key = next((name for name in (*KEYS, *_OTHER_KEYS) if name in sets), None)
        key = key or (sets[0] if len(sets) == len(content) == 1 else None)
    elif key not in sets:
        advice = suggestion(key, sets) if sets else "It is a bare state dict: name no key."
        raise UserError(f"{path} has no weights under the key {key}. {advice}")
    inner = dict(record_in(content[key] if key else as_read))  # a fork saves only this record
    network_g = network_g or _take_data(inner, NETWORK_KEY)
    training = training or _take_data(inner, TRAINING_KEY)
    entries = {bare_key(name): t for name, t in (content[key] if key else content).items()}
    if isinstance(entries.get("pro"), int | float):  # Real-CUGAN's mark of another input range
        entries["pro"] = torch.zeros(1)
    state = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    if not state:
        raise UserError(f"{path} holds no weights, bare or under {' or '.join(KEYS)}.")
    # A small file can hold huge tensors, whose elements share their memory.
    check_limits(path, sum(tensor.numel() for tensor in state.values()), len(state))
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise UserError(f"{path} holds weights that are not finite.")
    recorded = network_g if isinstance(network_g.get("type"), str) else None
    return Checkpoint(path, state, key, recorded, migrated_training_record(training, path))


def _take_data(content: dict[str, Any], name: str) -> dict[str, Any]:
    """Removes and returns our record of that name, unless the entry holds someone's weights."""
    entry = content.get(name)
    is_data = isinstance(entry, dict) and not any(map(torch.is_tensor, entry.values()))
    return content.pop(name) if is_data else {}


def tensors_digest(state: StateDict) -> str:
    """Returns a digest that is the same for the same weights, in whatever file they were."""
    hashed = hashlib.sha256()
    for key in sorted(state):
        hashed.update(key.encode())
        values = state[key].detach().cpu().flatten().contiguous()
        hashed.update(values.view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


@dataclass(frozen=True)
class Fit:
    """How far a set of weights fits a network."""

    matching: StateDict
    missing: list[str]
    misshapen: list[str]
    unused: list[str]

    @classmethod
    def of(cls, network: nn.Module, state: StateDict) -> "Fit":
        wanted = network.state_dict()
        common = [k for k in wanted if k in state and k != VARIANT_KEY]
        return cls(
            matching={k: state[k] for k in common if state[k].shape == wanted[k].shape},
            missing=[k for k in wanted if k not in state and k != VARIANT_KEY],
            misshapen=[k for k in common if state[k].shape != wanted[k].shape],
            unused=[k for k in without_counters(state) if k not in wanted and k != VARIANT_KEY],
        )

    @property
    def gaps(self) -> str:
        """Describes what does not fit. It is empty if everything does."""
        kinds = {
            "not in the file": self.missing,
            "of another shape": self.misshapen,
            "not in the network": self.unused,
        }
        return "; ".join(f"{kind}: {first_few(keys)}" for kind, keys in kinds.items() if keys)
