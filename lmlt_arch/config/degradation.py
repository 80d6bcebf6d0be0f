"""The keys of a `DamagedPhotoDataset`, and the presets for its degradations."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from lmlt_arch.common.errors import suggestion
from lmlt_arch.config.schema import DatasetOptions, FilePath, Integer, Natural
from lmlt_arch.config.sections import Section


def _as_range(value: Any) -> Any:
    return value if isinstance(value, list) else [value, value]


def _rising(ends: list[Any]) -> list[Any]:
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"write one number, or a range as [lowest, highest], not {ends}.")
    return ends


Number = TypeVar("Number")
Range = Annotated[list[Number], BeforeValidator(_as_range), AfterValidator(_rising)]
Share = Annotated[float, Field(ge=0, le=1)]
Widths = Range[Annotated[float, Field(ge=0.01, le=8)]]
Fractions = Range[Annotated[float, Field(ge=0.1, le=1)]]
Factors = Range[Annotated[float, Field(ge=0.1, le=12)]]
Levels = Range[Annotated[float, Field(ge=0, le=255)]]
Amounts = Range[Annotated[float, Field(ge=0, le=8)]]
Quantizers = Range[Annotated[Integer, Field(ge=1, le=51)]]
Qualities = Range[Annotated[Integer, Field(ge=1, le=100)]]


class Step(Section):
    probability: Share = 1


class Blur(Step):
    sigma: Widths
    irregular: Share = 0


class Resize(Step):
    factor: Factors


class Noise(Step):
    sigma: Levels
    grey: Share = 0
    shot: Share = 0
    coarse: Share = 0


class Sharpen(Step):
    sigma: Widths
    amount: Amounts


class Ringing(Step):
    cutoff: Fractions


class Codec(Step):
    off_grid: Share = 0


class Video(Codec):
    qp: Quantizers


class Compression(Codec):
    quality: Qualities


class Jpeg(Compression):
    full_colour: Share = 0


class Round(Section):
    blur: Blur | None = None
    resize: Resize | None = None
    noise: Noise | None = None
    sharpen: Sharpen | None = None
    ringing: Ringing | None = None
    video: Video | None = None
    jpeg: Jpeg | None = None
    webp: Compression | None = None


class EarlierRound(Round):
    probability: Share = 1


PRESETS: dict[str, dict[str, Any]] = {
    "mild": {
        "clean": 0.25,
        "noise": {"probability": 0.3, "sigma": [0.5, 4], "grey": 0.3},
        "jpeg": {"probability": 0.7, "quality": [75, 98], "off_grid": 0.25, "full_colour": 0.3},
        "webp": {"probability": 0.15, "quality": [80, 95], "off_grid": 0.25},
    },
    "photo": {
        "clean": 0.05,
        "blur": {"probability": 0.08, "sigma": [0.1, 0.5], "irregular": 0.3},
        "resize": {"probability": 0.08, "factor": [0.9, 2]},
        "noise": {"probability": 0.5, "sigma": [0.5, 12], "grey": 0.15, "shot": 0.15},
        "jpeg": {"probability": 0.55, "quality": [35, 97], "off_grid": 0.2, "full_colour": 0.15},
        "webp": {"probability": 0.25, "quality": [45, 95], "off_grid": 0.2},
    },
    "strong": {
        "clean": 0.05,
        "blur": {"probability": 0.6, "sigma": [0.1, 1], "irregular": 0.5},
        "resize": {"probability": 0.5, "factor": [0.6, 3]},
        "noise": {"probability": 0.6, "sigma": [1, 25], "grey": 0.4, "shot": 0.5},
        "ringing": {"probability": 0.1, "cutoff": [0.5, 1]},
        "jpeg": {"probability": 0.75, "quality": [25, 95], "off_grid": 0.3, "full_colour": 0.15},
        "webp": {"probability": 0.25, "quality": [30, 95], "off_grid": 0.3},
    },
    "faithful": {
        "clean": 0.08,
        "antialias": 0.8,
        "blur": {"probability": 0.33, "sigma": [0.4, 0.65]},
        "resize": {"probability": 0.02, "factor": [0.9, 2]},
        "noise": {"probability": 0.4, "sigma": [1, 10], "grey": 0.1, "shot": 0.1, "coarse": 0.04},
        "jpeg": {"probability": 0.68, "quality": [50, 95], "off_grid": 0.1, "full_colour": 0.05},
        "webp": {"probability": 0.15, "quality": [50, 90], "off_grid": 0.1},
    },
    "sharp": {
        "clean": 0.08,
        "antialias": 0.8,
        "earlier": {
            "probability": 0.4,
            "blur": {"probability": 0.4, "sigma": [0.1, 0.8], "irregular": 0.4},
            "resize": {"factor": [0.5, 2]},
            "noise": {
                "probability": 0.4,
                "sigma": [1, 12],
                "grey": 0.4,
                "shot": 0.4,
                "coarse": 0.3,
            },
            "sharpen": {"probability": 0.35, "sigma": [0.4, 1.5], "amount": [0.3, 1.5]},
            "video": {"probability": 0.2, "qp": [20, 34], "off_grid": 1},
            "jpeg": {"probability": 0.6, "quality": [45, 95], "off_grid": 1},
        },
        "blur": {"probability": 0.6, "sigma": [0.15, 1.25], "irregular": 0.3},
        "resize": {"probability": 0.1, "factor": [0.7, 2]},
        "noise": {
            "probability": 0.4,
            "sigma": [0.5, 16],
            "grey": 0.25,
            "shot": 0.25,
            "coarse": 0.25,
        },
        "sharpen": {"probability": 0.12, "sigma": [0.5, 1.5], "amount": [0.2, 1]},
        "ringing": {"probability": 0.05, "cutoff": [0.5, 1]},
        "video": {"probability": 0.08, "qp": [18, 32], "off_grid": 0.3},
        "jpeg": {"probability": 0.65, "quality": [30, 97], "off_grid": 0.2, "full_colour": 0.15},
        "webp": {"probability": 0.08, "quality": [45, 95], "off_grid": 0.2},
    },
    "drawing": {
        "clean": 0.06,
        "nearest": 0.25,
        "antialias": 0.35,
        "earlier": {
            "probability": 0.25,
            "blur": {"probability": 0.4, "sigma": [0.1, 0.8], "irregular": 0.3},
            "resize": {"factor": [0.55, 2.5]},
            "noise": {"probability": 0.25, "sigma": [1, 10], "grey": 0.5, "coarse": 0.4},
            "sharpen": {"probability": 0.35, "sigma": [0.4, 1.5], "amount": [0.3, 1.5]},
            "video": {"probability": 0.25, "qp": [20, 36], "off_grid": 1},
            "jpeg": {"probability": 0.55, "quality": [30, 95], "off_grid": 1},
        },
        "blur": {"probability": 0.38, "sigma": [0.15, 1.15], "irregular": 0.2},
        "resize": {"probability": 0.65, "factor": 1},
        "noise": {"probability": 0.3, "sigma": [0.5, 10], "grey": 0.35, "coarse": 0.25},
        "sharpen": {"probability": 0.08, "sigma": [0.5, 1.5], "amount": [0.2, 1]},
        "ringing": {"probability": 0.04, "cutoff": [0.5, 1]},
        "video": {"probability": 0.15, "qp": [18, 36], "off_grid": 0.3},
        "jpeg": {"probability": 0.74, "quality": [15, 90], "off_grid": 0.15, "full_colour": 0.12},
        "webp": {"probability": 0.05, "quality": [35, 95], "off_grid": 0.2},
    },
    # The ranges of Wang et al. (2021) at x4, in pixels of the input.
    "real_esrgan": {
        "earlier": {
            "blur": {"sigma": [0.05, 0.75], "irregular": 0.55},
            "resize": {"probability": 0.9, "factor": [0.6, 6]},
            "noise": {"sigma": [1, 30], "grey": 0.4, "shot": 0.5},
            "ringing": {"probability": 0.1, "cutoff": [0.2, 1]},
            "jpeg": {"quality": [30, 95]},
        },
        "blur": {"probability": 0.8, "sigma": [0.07, 0.5], "irregular": 0.55},
        "resize": {"probability": 0.7, "factor": [0.3, 1.2]},
        "noise": {"sigma": [1, 25], "grey": 0.4, "shot": 0.5},
        "ringing": {"probability": 0.8, "cutoff": [0.33, 1]},
        "jpeg": {"quality": [30, 95]},
    },
}


def _merged(preset: Any, changes: Any) -> Any:
    if not (isinstance(preset, dict) and isinstance(changes, dict)):
        return changes
    return preset | {key: _merged(preset.get(key), value) for key, value in changes.items()}


class DegradationOptions(Round):
    preset: str | None = None
    clean: Share = 0
    nearest: Share = 0
    antialias: Share = 0
    earlier: EarlierRound | None = None
    seed: Annotated[Natural, Field(lt=2**31)] = 0

    @classmethod
    def expanded(cls, data: Any, model_is_known: bool) -> Any:
        """Starts from the preset. A misspelt `jpeg: ~` is refused, as its step would stay on."""
        data = {"preset": data} if isinstance(data, str) else data
        name = data.get("preset") if isinstance(data, dict) else None
        if not isinstance(name, str):
            return data
        if name not in PRESETS:
            raise ValueError(f"there is no preset {name}. {suggestion(name, PRESETS)}")
        unknown = [k for k, v in data.items() if v is None and k not in cls.model_fields]
        if unknown:
            raise ValueError(
                f"unknown key {unknown[0]}. {suggestion(unknown[0], cls.model_fields)}"
            )
        return _merged(PRESETS[name], data)


class DegradedDatasetOptions(DatasetOptions):
    dataroot_gt: FilePath  # a run builds one set for each entry of a list
    damage: DegradationOptions
    gt_zoom: Fractions = [1, 1]
    gt_recolour: Share = 0
    gt_contrast: Share = 0
    patterns: Share = 0

    @classmethod
    def accepts_any_key(cls, data: dict[str, Any], model_is_known: bool) -> bool:
        return False
