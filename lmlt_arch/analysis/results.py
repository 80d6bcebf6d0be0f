"""Finding finished tests, and plotting them beside the published sizes."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from lmlt_arch.analysis import report
from lmlt_arch.analysis.figures import check_target, save
from lmlt_arch.common.errors import UserError, nearest
from lmlt_arch.recipes.table import PUBLISHED, SCORES_FILE


def gather(folders: list[Path]) -> list[report.Entry]:
    files = dict.fromkeys(file for folder in folders for file in _find(folder))
    return [_read(file) for file in files]


def _find(folder: Path) -> list[Path]:
    """Runs that a later one moved aside count only when they are named."""
    files = [
        f
        for f in sorted(folder.rglob(SCORES_FILE))
        if "_archived_" not in str(f.relative_to(folder))
    ]
    if not files:
        raise UserError(f"There is no finished test in {folder}. Run `basicsr test` first.")
    return files


def _read(file: Path) -> report.Entry:
    try:
        return TypeAdapter(report.Entry).validate_json(file.read_bytes())
    except ValidationError:
        raise UserError(f"{file} is damaged, or was not written by `basicsr test`.") from None


def plot(entries: list[report.Entry], dataset: str | None, path: Path) -> None:
    from lmlt_arch.analysis.models import untrained  # a table alone needs no torch
    from lmlt_arch.recipes.papers import paper_scores
    from lmlt_arch.weights.cost import count_parameters, multiply_adds, paper_input

    check_target(path)
    sets = list(dict.fromkeys(name for entry in entries for name in entry.scores))
    dataset = dataset or sets[0]
    entries = [e for e in entries if e.multiply_adds and report.psnr(e.scores, dataset)]
    if not entries:
        raise UserError(f"No run has a PSNR on {dataset}. {nearest(dataset, sets)}")
    published = []
    for name, recipe in PUBLISHED.items():
        if any(entry.scale == recipe.scale for entry in entries):
            network = untrained(name).network
            cost = count_parameters(network), multiply_adds(network, *paper_input(recipe.scale))
            label = name.rpartition("_")[0].replace("_", "-")
            published.append(report.Entry(label, recipe.scale, *cost, {}, paper_scores(name)))
    save(report.draw(entries, published, dataset), path)
