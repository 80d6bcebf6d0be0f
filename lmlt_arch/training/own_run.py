"""Testing a training file: its run's weights, on the benchmarks or on its validation sets."""

from collections.abc import Collection
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import Dataset, Metric, Validation
from lmlt_arch.data.layout import GT_FOLDER, lq_subfolder
from lmlt_arch.recipes.table import BENCHMARKS
from lmlt_arch.weights.run_records import latest_weights, numbered_weights

BENCHMARK_FOLDER = Path("datasets", "benchmark")


def is_for_training(opt: Options) -> bool:
    return isinstance(opt.get("datasets"), dict) and bool(opt["datasets"].get("train"))


def models_folder(name: str) -> Path:
    return Path("experiments", name, "models")


def use_own_weights(opt: Options, notes: list[str]) -> None:
    name = opt["name"]
    if (weights := latest_weights(models_folder(name))) is None:
        raise UserError(
            f"There are no weights in {models_folder(name)}. "
            "To train them, run `basicsr train` on the training file, under this `name`."
        )
    opt["path"]["pretrain_network_g"] = str(weights)
    step = max(numbered_weights(weights.parent), default=0)
    total = (opt.get("train") or {}).get("total_iter")
    if weights.stem != "net_g_latest" and isinstance(total, int | float) and step < total:
        notes.append(
            f"{name} has not finished: these weights are of step {step:,} of {total:,.0f}."
        )


def forget_param_key(opt: Options, forced: Collection[str]) -> None:
    """The file's is that of other weights."""
    if "path:param_key_g" not in forced:
        opt["path"]["param_key_g"] = None


def drop_fallback(opt: Options, forced: Collection[str], named: Path | None = None) -> None:
    """Weights that are named in the command must be there."""
    if named or "path:pretrain_network_g" in forced:
        opt["path"]["fallback_network_g"] = None


def as_test(opt: Options, forced: Collection[str], takes_rgb: bool, notes: list[str]) -> None:
    """Turns a validated training file into the test of its run, in place."""
    if "path:pretrain_network_g" not in forced:
        use_own_weights(opt, notes)
    forget_param_key(opt, forced)
    opt["path"]["resume_state"] = None

    train = opt["datasets"].pop("train")
    own = {key: section for key, section in opt["datasets"].items() if section}
    named = {key: section for key, section in own.items() if key.startswith("test")}
    # The benchmarks are photos in colour, which a network for grey images has no use for.
    benchmarks = _benchmarks(opt["scale"], train) if takes_rgb or train["color"] else {}
    for section in own.values():
        section["white_level"] = section["white_level"] or train["white_level"]
    opt["datasets"] = named or benchmarks or own
    if not opt["datasets"]:
        raise UserError(
            f"There is no benchmark for it in {BENCHMARK_FOLDER}, and it has no validation set. "
            "Run: basicsr download benchmark"
        )
    val = opt["val"] = opt["val"] or Validation().model_dump()
    if opt["datasets"] is benchmarks or not val["metrics"]:
        val["metrics"] = _standard_metrics(opt["scale"]) | (val["metrics"] or {})
    if val["self_ensemble"]:  # beside the plain test, not in its place
        opt["name"] += "+"


def _benchmarks(scale: int, train: Options) -> Options:
    others = sorted(path.name for path in BENCHMARK_FOLDER.glob("*"))
    sections = []
    for name in dict.fromkeys([*BENCHMARKS, *others]):
        gt, inputs = (BENCHMARK_FOLDER / name / p for p in (GT_FOLDER, lq_subfolder(scale, False)))
        if gt.is_dir() and inputs.is_dir():
            paths: Options = {"dataroot_gt": str(gt), "dataroot_lq": str(inputs)}
            alike = {key: train[key] for key in ("color", "mean", "std")}
            sections.append(Dataset(name=name, filename_tmpl=f"{{}}x{scale}", **paths, **alike))
    return {f"test_{i:02}": section.model_dump() for i, section in enumerate(sections, 1)}


def _standard_metrics(scale: int) -> Options:
    settings: Options = {"crop_border": scale, "test_y_channel": True}
    return {
        name: Metric(type=f"calculate_{name}", **settings).model_dump() for name in ("psnr", "ssim")
    }
