"""Chooses the sets and metrics with which `basicsr test` scores the run of a training file."""

from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.schema import DatasetOptions, Metric, Options
from lmlt_arch.data.layout import BENCHMARKS, GT_FOLDER, lq_subfolder

BENCHMARK_FOLDER = Path("datasets", "benchmark")


def use_test_sets(options: Options, takes_rgb: bool, notes: list[str]) -> None:
    """Takes the file's `test_` sets, or else the benchmarks, and then its validation sets."""
    train = options.datasets.pop("train")
    own = options.datasets
    val = options.val
    named = {key: section for key, section in own.items() if key.startswith("test")}
    # The benchmarks are colour photos, which a network for grey images has no use for.
    benchmarks = (
        _benchmarks(options.scale, train) if not named and (takes_rgb or train.color) else {}
    )
    tests = named | benchmarks
    options.datasets = tests
    others = list(tests.values())
    for key, section in own.items():
        section.white_level = section.white_level or train.white_level
        namesakes = [other for other in others if other.name == section.name]
        if key in named or any(_images(other) == _images(section) for other in namesakes):
            continue
        if benchmarks and section.type == "SingleImageDataset":
            notes.append(f"Skipping {section.name}: PSNR and SSIM need ground truth.")
            continue
        if namesakes:
            section.name += " (validation)"
        tests[key] = section
    if not options.datasets:
        raise UserError(
            f"There is no benchmark for it in {BENCHMARK_FOLDER}, and it has no validation set. "
            "Run: basicsr download benchmark"
        )
    if benchmarks or not val.metrics:
        standard: dict[str, Any] = {"crop_border": options.scale, "test_y_channel": True}
        metrics = {name: Metric(type=f"calculate_{name}", **standard) for name in ("psnr", "ssim")}
        val.metrics = metrics | val.metrics
    if val.self_ensemble:  # its results go beside those of the plain test
        options.name += "+"


def _images(section: DatasetOptions) -> list[Any]:
    roots = (section.dataroot_gt, section.dataroot_lq, section.meta_info_file)
    return [section.type, *(root and Path(root).resolve() for root in roots)]


def _benchmarks(scale: int, train: DatasetOptions) -> dict[str, DatasetOptions]:
    sections: dict[str, DatasetOptions] = {}
    others = sorted(path.name for path in BENCHMARK_FOLDER.glob("*"))
    for name in dict.fromkeys([*BENCHMARKS, *others]):
        gt, lq = (
            BENCHMARK_FOLDER / name / part for part in (GT_FOLDER, lq_subfolder(scale, False))
        )
        if gt.is_dir() and lq.is_dir():
            sections[f"test_{len(sections) + 1:02}"] = DatasetOptions(
                name=name,
                dataroot_gt=str(gt),
                dataroot_lq=str(lq),
                filename_tmpl=f"{{}}x{scale}",
                **train.model_dump(include={"color", "mean", "std"}),
            )
    return sections
