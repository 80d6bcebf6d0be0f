"""The keys of an option file, as one typed object. docs/options.md describes each key.

To add a key, add its field here. It is then validated, and counts as part of the experiment.
"""

import os
import reprlib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from lmlt_arch.common.errors import UserError, suggestion

# These models and data sets read no other keys than those below, so any other is a mistake.
KNOWN_MODELS = ("SRModel", "SwinIRModel")
DEGRADED_SET = "DamagedPhotoDataset"  # its further keys are in degradation.py
KNOWN_SETS = ("PairedImageDataset", "SingleImageDataset", DEGRADED_SET)

# Marks for fields.
INCIDENTAL = "changes where or how fast a run goes, but not its result, so resuming allows it"
STEP = "is implemented by our training step, so a model with another step must support it"


def whole(value: Any) -> Any:
    """Turns 5000.0 into 5000, since BasicSR's files write counts as `!!float 5e3`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _folder_name(name: str) -> str:
    if name.strip(". ") == "" or any(mark in name for mark in "/\\\0") or len(name.encode()) > 200:
        raise ValueError(f"{name!r} must be a plain folder name, not a path")
    return name


def _expanded(path: Any) -> Any:
    return os.path.expanduser(path) if isinstance(path, str | os.PathLike) else path


def _without_nulls(sections: Any) -> Any:
    is_mapping = isinstance(sections, dict)
    return {k: v for k, v in sections.items() if v is not None} if is_mapping else sections or {}


Integer = Annotated[int, BeforeValidator(whole)]
Count = Annotated[Integer, Field(gt=0, lt=2**31)]
Natural = Annotated[Integer, Field(ge=0)]
FolderName = Annotated[str, AfterValidator(_folder_name)]
FilePath = Annotated[str, BeforeValidator(_expanded)]
Precision = Literal["float32", "bfloat16", "float16"]
STRICT = ConfigDict(strict=True, allow_inf_nan=False)


class OpenSection(BaseModel):
    """A section that keeps the keys which it does not know."""

    model_config = ConfigDict(**STRICT, extra="allow", protected_namespaces=())

    @property
    def extra(self) -> dict[str, Any]:
        return self.model_extra or {}


class Section(OpenSection):
    """A section that refuses unknown keys, and suggests the closest known one."""

    @classmethod
    def accepts_any_key(cls, data: dict[str, Any], model_is_known: bool) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and not cls.accepts_any_key(data, bool(info.context)):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            if unknown := [key for key in data if key not in known]:
                raise ValueError(f"unknown key {unknown[0]}. {suggestion(unknown[0], known)}")
        return {} if data is None else data  # None is a heading with nothing under it


class ModelSection(Section):
    """A section in which other people's models may have keys of their own."""

    @classmethod
    def accepts_any_key(cls, data: dict[str, Any], model_is_known: bool) -> bool:
        return not model_is_known


class Component(OpenSection):
    """A registered class. Its arguments are the `extra` keys, which components.py checks."""

    type: str

    def for_basicsr(self) -> dict[str, Any]:
        return {"type": self.type, **self.extra}


class Metric(Component):
    better: Annotated[Literal["higher", "lower"] | None, INCIDENTAL] = None


class Loss(Component):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    teacher: str | None = None


class IOBackend(Component):
    type: Literal["disk", "lmdb", "memcached"] = "disk"


class DatasetOptions(Section):
    name: FolderName
    type: str = "PairedImageDataset"
    dataroot_gt: FilePath | None = None
    dataroot_lq: FilePath | None = None
    meta_info_file: FilePath | None = None
    filename_tmpl: str = "{}"
    io_backend: Annotated[IOBackend, INCIDENTAL] = IOBackend()
    mean: list[float] | None = None
    std: list[Annotated[float, Field(gt=0)]] | None = None
    color: Literal["y"] | None = None
    white_level: Annotated[Integer, Field(gt=0, le=65_535)] | None = None
    allow_mismatched_pairs: Annotated[bool, INCIDENTAL] = False
    gt_size: Count | None = None
    use_hflip: bool = True
    use_flip: Annotated[bool | None, INCIDENTAL] = Field(None, exclude=True)
    use_rot: bool = True
    use_shuffle: Annotated[bool, INCIDENTAL] = True
    # Resuming compares the total batch instead of these two.
    batch_size: Annotated[Count | None, INCIDENTAL] = None
    batch_size_per_gpu: Annotated[Count | None, INCIDENTAL] = None
    num_worker_per_gpu: Annotated[Natural, INCIDENTAL] = 4
    dataset_enlarge_ratio: Annotated[Count, INCIDENTAL] = 1
    prefetch_mode: Annotated[Literal["cpu", "cuda"] | None, INCIDENTAL] = None
    num_prefetch_queue: Annotated[Count, INCIDENTAL] = 1
    pin_memory: Annotated[bool, INCIDENTAL] = False
    persistent_workers: Annotated[bool, INCIDENTAL] = False

    @classmethod
    def accepts_any_key(cls, data: dict[str, Any], model_is_known: bool) -> bool:
        return data.get("type", KNOWN_SETS[0]) not in KNOWN_SETS[:2]

    @model_validator(mode="after")
    def _apply_use_flip(self) -> "DatasetOptions":
        """Older versions of BasicSR call `use_hflip` by that name."""
        if self.use_flip is not None:
            self.use_hflip = self.use_flip
        return self

    def for_basicsr(self, key: str, scale: int) -> dict[str, Any]:
        """`key` is this section's key under `datasets`, such as "val_2"."""
        # A run keeps one loader, whose workers already read ahead.
        loading = {"prefetch_mode": None, "persistent_workers": False}
        return self.model_dump() | loading | {"phase": key.partition("_")[0], "scale": scale}

    def check_patch_size(self, scale: int, where: str) -> None:
        if self.gt_size is None:
            raise UserError(f"{where}: this key is required.")
        if self.gt_size % scale:
            raise UserError(f"{where}: {self.gt_size} is not a multiple of scale {scale}.")


class PathOptions(ModelSection):
    pretrain_network_g: FilePath | None = None
    fallback_network_g: str | None = None
    param_key_g: str | None = None
    strict_load_g: bool = True
    resume_state: FilePath | None = None
    ignore_resume_networks: list[str] | None = None


class TrainOptions(ModelSection):
    total_iter: Count
    warmup_iter: Integer = -1
    ema_decay: Annotated[float, Field(ge=0, lt=1), STEP] = 0
    optim_g: Component
    scheduler: Component
    pixel_opt: Component | None = None
    fft_opt: Annotated[Component | None, STEP] = None
    perceptual_opt: Component | None = None
    losses: Annotated[list[Loss] | None, STEP] = None
    teacher_input: Literal["clean"] | None = None
    grad_clip: Annotated[float | None, Field(gt=0), STEP] = None
    precision: Annotated[Precision, STEP] = "float32"
    compile: Annotated[Literal[True, False, "auto"], STEP, INCIDENTAL] = "auto"
    kernel: Annotated[Literal["auto", "torch", "triton"], STEP, INCIDENTAL] = "auto"
    micro_batch_size: Annotated[Count | None, STEP, INCIDENTAL] = None

    @property
    def teachers(self) -> list[str]:
        return list(dict.fromkeys(loss.teacher for loss in self.losses or () if loss.teacher))

    @property
    def scheduled_iterations(self) -> int:
        """The length of a cosine schedule, or 0 for a schedule without an end."""
        return int(sum(self.scheduler.extra.get("periods", ())))


class ValOptions(ModelSection):
    val_freq: Annotated[Count | None, INCIDENTAL] = None
    save_img: Annotated[bool, INCIDENTAL] = False
    suffix: Annotated[FolderName | Literal[""] | None, INCIDENTAL] = None
    pbar: Annotated[bool, INCIDENTAL] = False
    self_ensemble: bool = False
    precision: Annotated[Precision, INCIDENTAL] = "float32"
    metrics: Annotated[dict[str, Metric], BeforeValidator(_without_nulls)] = {}


class WandbOptions(Section):
    project: str | None = None
    resume_id: str | None = None


class LoggerOptions(Section):
    print_freq: Count = 100
    save_checkpoint_freq: Count = 5000
    keep_checkpoints: Count | None = None
    use_tb_logger: bool = True
    wandb: WandbOptions = WandbOptions()


class DistOptions(Section):
    backend: Literal["nccl", "gloo"] | None = None
    port: Count | None = None


class NetworkOptions(OpenSection):
    """The part of an option file that is needed to load its network."""

    name: str = ""
    scale: Count
    network_g: Component
    path: Annotated[PathOptions, INCIDENTAL] = PathOptions()


class Options(ModelSection, NetworkOptions):
    name: Annotated[FolderName, INCIDENTAL]
    model_type: str = "SRModel"
    num_gpu: Annotated[Natural | Literal["auto"], INCIDENTAL] = "auto"
    manual_seed: Annotated[Annotated[Natural, Field(lt=2**31)] | None, INCIDENTAL] = None
    find_unused_parameters: Annotated[bool, INCIDENTAL] = False
    datasets: Annotated[dict[str, DatasetOptions], BeforeValidator(_without_nulls)]
    train_or_none: TrainOptions | None = Field(None, alias="train")
    val: ValOptions = ValOptions()
    logger: Annotated[LoggerOptions, INCIDENTAL] = LoggerOptions()
    dist_params: Annotated[DistOptions, INCIDENTAL] = DistOptions()

    @property
    def train(self) -> TrainOptions:
        if self.train_or_none is None:
            raise UserError("train: this section is required. For a test file, run `basicsr test`.")
        return self.train_or_none

    @property
    def scored_sets(self) -> dict[str, DatasetOptions]:
        """The validation or test sets."""
        return {key: section for key, section in self.datasets.items() if key != "train"}

    @property
    def best_criterion(self) -> tuple[str, str]:
        """The names of the set and the metric that net_g_best.pth goes by: the first of each."""
        return next(iter(self.scored_sets.values())).name, next(iter(self.val.metrics))

    @model_validator(mode="before")
    @classmethod
    def _move_top_level_keys(cls, data: Any, info: ValidationInfo) -> Any:
        """BasicSR's test_RCAN.yml has keys of `val` at the top level."""
        if not info.context:  # another model may read them there
            return data
        data = dict(data)
        if data.pop("crop_border", None) is not None:
            raise ValueError("crop_border has no effect here. Give it to each of val.metrics.")
        moved = {key: data.pop(key) for key in ("suffix", "save_img") if key in data}
        if isinstance(val := data.get("val") or {}, dict):
            data["val"] = moved | val
        return data


AnySection = TypeVar("AnySection", bound=BaseModel)


def validate(kind: type[AnySection], values: dict[str, Any]) -> AnySection:
    """Builds the typed object from the values of a file, or names the keys that are wrong."""
    model_is_known = kind is Options and values.get("model_type", "SRModel") in KNOWN_MODELS
    try:
        return kind.model_validate(values, context=model_is_known)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def explain(error: ValidationError, prefix: str = "") -> str:
    """Rewrites pydantic's report as one line for each of the first five wrong keys."""
    lines: dict[str, str] = {}
    for fault in error.errors():
        # A union adds the name of each alternative to the location.
        keys = [str(key) for key in fault["loc"] if "[" not in str(key)]
        if fault["type"] == "value_error":
            text = fault["msg"].removeprefix("Value error, ")
        elif fault["type"] == "missing":
            text = "this key is required."
        else:
            is_section = fault["type"] == "model_type"
            wanted = "should be a section of keys" if is_section else fault["msg"]
            text = f"{wanted.removeprefix('Input ')}, not {reprlib.repr(fault['input'])}."
            if fault["type"] == "string_type" and fault["input"] is not None:
                text += " Put it in quotes."
        lines.setdefault(".".join(filter(None, [prefix, *keys])) or "top level", text)
    return "\n".join(f"{where}: {text}" for where, text in list(lines.items())[:5])
