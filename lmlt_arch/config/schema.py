"""The keys of an option file, and their types. docs/options.md describes each."""

import os
import reprlib
from typing import Annotated, Any, Literal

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
from lmlt_arch.config.option_file import Options

CHECKED_MODELS = ("SRModel", "SwinIRModel")  # other models read keys that we cannot know
DEGRADED_SET = "DamagedPhotoDataset"  # it checks its own keys as it is built
CHECKED_SETS = ("PairedImageDataset", "SingleImageDataset", DEGRADED_SET)


def whole(value: Any) -> Any:
    """BasicSR's files write counts as `!!float 5e3`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _folder_name(name: str) -> str:
    if name.strip(". ") == "" or any(mark in name for mark in "/\\\0") or len(name.encode()) > 200:
        raise ValueError(f"{name!r} must be a plain folder name, not a path")
    return name


def _expanded(path: Any) -> Any:
    return os.path.expanduser(path) if isinstance(path, str | os.PathLike) else path


Integer = Annotated[int, BeforeValidator(whole)]
Count = Annotated[Integer, Field(gt=0, lt=2**31)]
Natural = Annotated[Integer, Field(ge=0)]
FolderName = Annotated[str, AfterValidator(_folder_name)]
Place = Annotated[str, BeforeValidator(_expanded)]
Precision = Literal["float32", "bfloat16", "float16"]
STRICT = ConfigDict(strict=True, allow_inf_nan=False)


class Open(BaseModel):
    model_config = ConfigDict(**STRICT, extra="allow", protected_namespaces=())


class Section(Open):
    @classmethod
    def accepts_any_key(cls, data: Options, model_is_checked: bool) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any, info: ValidationInfo) -> Any:
        if data is None:  # a heading with nothing under it
            return {}
        if isinstance(data, dict) and not cls.accepts_any_key(data, bool(info.context)):
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key}. {suggestion(key, cls.model_fields)}")
        return data


class ModelSection(Section):
    @classmethod
    def accepts_any_key(cls, data: Options, model_is_checked: bool) -> bool:
        return not model_is_checked


class Component(Open):
    """A registered class and its arguments, which components.py holds against its signature."""

    type: str


class Metric(Component):
    better: Literal["higher", "lower"] | None = None  # `check_metric` fills in that of a known one


class Loss(Component):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    teacher: str | None = None


class Backend(Component):
    type: Literal["disk", "lmdb", "memcached"] = "disk"


class Dataset(Section):
    name: FolderName
    type: str = "PairedImageDataset"
    dataroot_gt: Place | None = None
    dataroot_lq: Place | None = None
    meta_info_file: Place | None = None
    filename_tmpl: str = "{}"
    io_backend: Backend = Backend()
    mean: list[float] | None = None
    std: list[Annotated[float, Field(gt=0)]] | None = None
    color: Literal["y"] | None = None
    white_level: Annotated[Integer, Field(gt=0, le=65_535)] | None = None
    allow_mismatched_pairs: bool = False
    gt_size: Count | None = None
    use_hflip: bool = True
    use_flip: bool | None = Field(None, exclude=True)  # older files' name for use_hflip
    use_rot: bool = True
    use_shuffle: bool = True
    batch_size: Count | None = None
    batch_size_per_gpu: Count | None = None
    num_worker_per_gpu: Natural = 4
    dataset_enlarge_ratio: Count = 1
    prefetch_mode: Literal["cpu", "cuda"] | None = None
    num_prefetch_queue: Count = 1
    pin_memory: bool = False
    persistent_workers: bool = False

    @classmethod
    def accepts_any_key(cls, data: Options, model_is_checked: bool) -> bool:
        kind = data.get("type", CHECKED_SETS[0])
        return kind == DEGRADED_SET or kind not in CHECKED_SETS

    @model_validator(mode="after")
    def _take_the_older_name(self) -> "Dataset":
        if self.use_flip is not None:
            self.use_hflip = self.use_flip
        return self


class Paths(ModelSection):
    pretrain_network_g: str | None = None
    fallback_network_g: str | None = None
    param_key_g: str | None = None
    strict_load_g: bool = True
    resume_state: str | None = None
    ignore_resume_networks: list[str] | None = None


class Train(ModelSection):
    total_iter: Count
    warmup_iter: Integer = -1
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0
    optim_g: Component
    scheduler: Component
    pixel_opt: Component | None = None
    fft_opt: Component | None = None
    perceptual_opt: Component | None = None
    losses: list[Loss] | None = None
    teacher_input: Literal["clean"] | None = None
    grad_clip: Annotated[float, Field(gt=0)] | None = None
    precision: Precision = "float32"
    compile: Literal[True, False, "auto"] = "auto"
    kernel: Literal["auto", "torch", "triton"] = "auto"
    micro_batch_size: Count | None = None


class Validation(ModelSection):
    val_freq: Count | None = None
    save_img: bool = False
    suffix: FolderName | Literal[""] | None = None
    pbar: bool = False
    self_ensemble: bool = False
    precision: Precision = "float32"
    metrics: dict[str, Metric] | None = None


class Wandb(Section):
    project: str | None = None
    resume_id: str | None = None


class Logger(Section):
    print_freq: Count = 100
    save_checkpoint_freq: Count = 5000
    keep_checkpoints: Count | None = None
    use_tb_logger: bool = True
    wandb: Wandb | None = None


class Distributed(Section):
    backend: Literal["nccl", "gloo"] | None = None
    port: Count | None = None


class OptionFile(ModelSection):
    name: FolderName
    model_type: str = "SRModel"
    scale: Count
    num_gpu: Natural | Literal["auto"] = "auto"
    manual_seed: Annotated[Natural, Field(lt=2**31)] | None = None
    find_unused_parameters: bool = False
    datasets: dict[str, Dataset | None]
    network_g: Component
    path: Paths = Paths()
    train: Train | None = None
    val: Validation | None = None
    logger: Logger = Logger()
    dist_params: Distributed = Distributed()

    @model_validator(mode="before")
    @classmethod
    def _move_older_keys(cls, data: Any, info: ValidationInfo) -> Any:
        """BasicSR's test_RCAN.yml has these at the top, where they once stood."""
        if not (info.context and isinstance(data, dict)):  # another model may read them there
            return data
        data = dict(data)
        if data.pop("crop_border", None) is not None:
            raise ValueError("crop_border has no effect here. Give it to each of val.metrics.")
        older = {key: data.pop(key) for key in ("suffix", "save_img") if key in data}
        if older and isinstance(val := data.get("val") or {}, dict):
            data["val"] = older | val
        return data


def validated(options: Options, with_defaults: bool = True) -> Options:
    """The checked options, with counts as integers."""
    checked = options.get("model_type", "SRModel") in CHECKED_MODELS
    try:
        model = OptionFile.model_validate(options, context=checked)
        return model.model_dump(exclude_defaults=not with_defaults)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def check_patch_size(gt_size: int | None, scale: int, where: str) -> None:
    if gt_size is None:
        raise UserError(f"{where}: this key is required.")
    if gt_size % scale:
        raise UserError(f"{where}: {gt_size} is no multiple of scale {scale}.")


def explain(error: ValidationError, prefix: str = "") -> str:
    lines: dict[str, str] = {}
    for fault in error.errors():
        # A union adds the name of each alternative to the location.
        keys = [str(key) for key in fault["loc"] if "[" not in str(key)]
        where = ".".join(filter(None, [prefix, *keys])) or "top level"
        if fault["type"] == "value_error":
            text = fault["msg"].removeprefix("Value error, ")
        elif fault["type"] == "missing":
            text = "this key is required."
        else:
            wanted = (
                "should be a section of keys" if fault["type"] == "model_type" else fault["msg"]
            )
            text = f"{wanted.removeprefix('Input ')}, not {reprlib.repr(fault['input'])}."
            if fault["type"] == "string_type" and fault["input"] is not None:
                text += " Put it in quotes."
        lines.setdefault(where, text)
    return "\n".join(f"{where}: {text}" for where, text in list(lines.items())[:5])
