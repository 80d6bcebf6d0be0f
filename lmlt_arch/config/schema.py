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
    Field,
    ValidationError,
    model_validator,
)

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.sections import Context, InvalidKeys, ModelSection, OpenSection, Section

# These models and data sets read no other keys than those below, so any other is a mistake.
KNOWN_MODELS = ("SRModel", "SwinIRModel")
DEGRADED_SET = "DamagedPhotoDataset"  # its further keys are in degradation.py
KNOWN_SETS = ("PairedImageDataset", "SingleImageDataset", DEGRADED_SET)

# These keys of a data set say where its images are.
LOCATION_KEYS = (
    "dataroot_gt",
    "dataroot_lq",
    "meta_info_file",
    "filename_tmpl",
    "filename_tmpl_gt",
)
# These keys of `train` hold one loss each, which is logged under these names.
LOSS_KEYS = {
    "pixel_opt": ["l_pix"],
    "fft_opt": ["l_freq"],
    "perceptual_opt": ["l_percep", "l_style"],
}
FROM_WEIGHTS = ""  # the `type` of a `network_g` that a test file leaves to its checkpoint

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


def _one_or_more(value: Any) -> Any:
    values = value if isinstance(value, list) else [value]
    texts = [_expanded(each) for each in values]
    if not texts or not all(isinstance(text, str | None) for text in texts):
        raise ValueError(
            f"should be a text or a list of them, not {reprlib.repr(value)}. Put it in quotes."
        )
    return texts if len(texts) > 1 else texts[0]


def _without_nulls(sections: Any) -> Any:
    is_mapping = isinstance(sections, dict)
    return {k: v for k, v in sections.items() if v is not None} if is_mapping else sections or {}


Integer = Annotated[int, BeforeValidator(whole)]
Count = Annotated[Integer, Field(gt=0, lt=2**31)]
Natural = Annotated[Integer, Field(ge=0)]
FolderName = Annotated[str, AfterValidator(_folder_name)]
FilePath = Annotated[str, BeforeValidator(_expanded)]
# A text, or in `datasets.train` a list with one for each of several sets.
PerSet = Annotated[Any, AfterValidator(_one_or_more)]
Precision = Literal["float32", "bfloat16", "float16"]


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
    dataroot_gt: PerSet = None
    dataroot_lq: PerSet = None
    meta_info_file: PerSet = None
    filename_tmpl: PerSet = "{}"
    filename_tmpl_gt: PerSet = "{}"
    sampling_weights: list[Annotated[float, Field(gt=0)]] | None = None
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

    @model_validator(mode="after")
    def _check_lists(self) -> "DatasetOptions":
        count = len(self.dataroot_gt) if isinstance(self.dataroot_gt, list) else 1
        for key in (*LOCATION_KEYS, "sampling_weights"):
            value = getattr(self, key)
            if key == "dataroot_lq" and value and not isinstance(value, list):
                value = [value]
            if isinstance(value, list) and len(value) != count:
                raise ValueError(f"dataroot_gt names {count} sets, and {key} {len(value)}.")
        return self

    @property
    def parts(self) -> list["DatasetOptions"]:
        """A section for each of the sets that this one lists."""
        if not isinstance(self.dataroot_gt, list):
            return [self]
        locations = {key: getattr(self, key) for key in LOCATION_KEYS}
        lists = {key: value for key, value in locations.items() if isinstance(value, list)}
        defaults = {key: DatasetOptions.model_fields[key].default for key in lists}
        return [
            self.model_copy(
                update={key: values[index] or defaults[key] for key, values in lists.items()}
                | {"sampling_weights": None}
            )
            for index in range(len(self.dataroot_gt))
        ]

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
    param_key: Annotated[str | None, INCIDENTAL] = None
    strict_load_g: bool = True
    resume_state: FilePath | None = None
    ignore_resume_networks: list[str] | None = None

    @model_validator(mode="after")
    def _apply_param_key(self) -> "PathOptions":
        """Some repositories call `param_key_g` by that name."""
        self.param_key_g = self.param_key_g or self.param_key
        return self


class StageOptions(Section):
    after_iter: Count
    gt_size: Count | None = None
    batch_size: Count | None = None
    batch_size_per_gpu: Count | None = None
    losses: Annotated[list[Loss], Field(min_length=1)] | None = None


def _in_order(stages: list[StageOptions]) -> list[StageOptions]:
    starts = [stage.after_iter for stage in stages]
    if starts != sorted(set(starts)):
        raise ValueError(f"after_iter must rise from stage to stage, and it is {starts}.")
    return stages


class Replay(Section):
    teacher: str
    set: Natural  # its place in the list datasets.train.dataroot_gt


class TrainOptions(ModelSection):
    total_iter: Count
    warmup_iter: Integer = -1
    ema_decay: Annotated[float, Field(ge=0, lt=1), STEP] = 0
    optim_g: Component
    # The default keeps the learning rate constant, in a form that every fork's models know.
    scheduler: Component = Component.model_validate({"type": "MultiStepLR", "milestones": []})
    pixel_opt: Component | None = None
    fft_opt: Annotated[Component | None, STEP] = None
    perceptual_opt: Component | None = None
    losses: Annotated[list[Loss] | None, STEP] = None
    stages: Annotated[Annotated[list[StageOptions], AfterValidator(_in_order)] | None, STEP] = None
    teacher_input: Literal["clean"] | None = None
    replay: Annotated[Replay | None, STEP] = None
    grad_clip: Annotated[float | None, Field(gt=0), STEP] = None
    precision: Annotated[Literal[Precision, "auto"], STEP] = "float32"
    compile: Annotated[Literal[True, False, "auto"], STEP, INCIDENTAL] = "auto"
    kernel: Annotated[Literal["auto", "torch", "triton"], STEP, INCIDENTAL] = "auto"
    micro_batch_size: Annotated[Count | None, STEP, INCIDENTAL] = None

    @property
    def teachers(self) -> list[str]:
        stages: list[Any] = [self, *(self.stages or ())]
        losses = (loss for stage in stages for loss in stage.losses or ())
        taught = (*losses, self.replay)
        return list(dict.fromkeys(each.teacher for each in taught if each and each.teacher))

    @property
    def scheduled_iterations(self) -> int:
        """The length of a cosine or one-cycle schedule, or 0 for a schedule without an end."""
        arguments = self.scheduler.extra
        by_epochs = (arguments.get("epochs") or 0) * (arguments.get("steps_per_epoch") or 0)
        return int(sum(arguments.get("periods", ())) or arguments.get("total_steps") or by_epochs)


class ValOptions(ModelSection):
    val_freq: Annotated[Count | None, INCIDENTAL] = None
    save_img: Annotated[bool, INCIDENTAL] = False
    suffix: Annotated[FolderName | Literal[""] | None, INCIDENTAL] = None
    pbar: Annotated[bool, INCIDENTAL] = False
    self_ensemble: bool = False
    # Only BasicSR's video models read these two, but other files have inherited them.
    flip_seq: Annotated[bool, INCIDENTAL] = False
    center_frame_only: Annotated[bool, INCIDENTAL] = False
    precision: Annotated[Precision, INCIDENTAL] = "float32"
    metrics: Annotated[dict[str, Metric], BeforeValidator(_without_nulls)] = {}


class WandbOptions(Section):
    project: str | None = None
    entity: str | None = None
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


class NetworkOptions(ModelSection):
    """The part of an option file that is needed to load its network."""

    name: str = ""
    scale: Count
    network_g: Component = Component(type=FROM_WEIGHTS)
    path: Annotated[PathOptions, INCIDENTAL] = PathOptions()


class Options(NetworkOptions):
    name: Annotated[FolderName, INCIDENTAL]
    model_type: str = "SRModel"
    num_gpu: Annotated[Natural | Literal["auto"], INCIDENTAL] = "auto"
    manual_seed: Annotated[Annotated[Natural, Field(lt=2**31)] | None, INCIDENTAL] = None
    find_unused_parameters: Annotated[bool, INCIDENTAL] = False
    ignore_keys: Annotated[list[str] | None, INCIDENTAL] = None
    datasets: Annotated[dict[str, DatasetOptions], BeforeValidator(_without_nulls)]
    train_or_none: TrainOptions | None = Field(None, alias="train")
    val: ValOptions = ValOptions()
    logger: Annotated[LoggerOptions, INCIDENTAL] = LoggerOptions()
    dist_params: Annotated[DistOptions, INCIDENTAL] = DistOptions()

    @model_validator(mode="after")
    def _refuse_mixed_scores(self) -> "Options":
        mixed = [key for key, section in self.scored_sets.items() if len(section.parts) > 1]
        if mixed:
            raise ValueError(f"datasets.{mixed[0]} lists several sets. Give each its own section.")
        return self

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

    @classmethod
    def expanded(cls, data: Any, model_is_known: bool) -> Any:
        """BasicSR's test_RCAN.yml has keys of `val` at the top level."""
        if not model_is_known:  # another model may read them there
            return data
        data = dict(data)
        if data.pop("crop_border", None) is not None:
            raise ValueError("crop_border has no effect here. Give it to each of val.metrics.")
        moved = {key: data.pop(key) for key in ("suffix", "save_img") if key in data}
        val = data.get("val") or {}
        if isinstance(val, dict):
            data["val"] = moved | val
        return data


AnySection = TypeVar("AnySection", bound=BaseModel)


def validate(kind: type[AnySection], values: dict[str, Any]) -> AnySection:
    """Builds the typed object from the values of a file, or names the keys that are wrong."""
    model_is_known = kind is Options and (values.get("model_type") or "SRModel") in KNOWN_MODELS
    ignored = values.get("ignore_keys")
    context = Context(model_is_known, tuple(ignored) if isinstance(ignored, list) else ())
    try:
        return kind.model_validate(values, context=context)
    except ValidationError as error:
        raise InvalidKeys(error) from None
