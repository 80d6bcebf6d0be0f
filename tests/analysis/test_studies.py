import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, gap, photo, pixels_of, save_image, scoring_file, scrambled, upscaler
from matplotlib.figure import Figure
from torch import nn
from training.test_training import EDSR, SWINIR

from lmlt_arch import LMLT, ESCANet, upscale
from lmlt_arch.analysis import features, lam, profile_figures
from lmlt_arch.analysis.figures import Patch
from lmlt_arch.analysis.profile import profile
from lmlt_arch.data.bicubic import bicubic_upscale, downscale
from lmlt_arch.recipes.table import RECIPES
from lmlt_arch.weights.building import build_network
from lmlt_arch.weights.cost import multiply_adds
from lmlt_arch.weights.loading import Loaded, load_network


@pytest.fixture
def saved_figures(monkeypatch):
    """Every figure that reaches a file."""
    figures = []
    savefig = Figure.savefig

    def recorded(figure, *arguments, **settings):
        savefig(figure, *arguments, **settings)
        figures.append(figure)

    monkeypatch.setattr(Figure, "savefig", recorded)
    return figures


def panels(figure):
    """Each captioned image, as (caption, values)."""
    shown = [axes for axes in figure.axes if axes.images]
    return [(axes.get_xlabel(), np.asarray(axes.images[0].get_array())) for axes in shown]


@pytest.fixture
def image():
    return save_image(photo(30, 38), "image.png")


@pytest.fixture
def upstream_files(data):
    return [
        scoring_file(
            data,
            checkpoint(build_network(dict(n)), f"{i}.pth"),
            f"{i}.yml",
            network_g=n,
            name=n["type"],
        )
        for i, n in enumerate((EDSR, SWINIR))
    ]


@pytest.mark.parametrize(
    ("name", "parameters", "billions", "halves"),
    [
        ("LMLT_Tiny_x4", 251_040, 15.4, ("LHSB", "CCM")),
        ("ESCANet_Base_x4", 354_388, 18.9, ("SEM", "CEM")),
    ],
)
@pytest.mark.slow
def test_profile_totals_and_parts(name, parameters, billions, halves):
    network = build_network(RECIPES[name].network_g).eval()
    total, *parts = profile(network, torch.rand(1, 3, 180, 320), repeats=1).parts
    assert total.parameters == parameters
    assert total.multiply_adds / 1e9 == pytest.approx(billions, rel=0.01)
    assert sum(part.multiply_adds for part in parts if part.depth == 1) == total.multiply_adds
    mixers = [part for part in parts if part.kind in halves]
    assert len(mixers) == 2 and sum(p.multiply_adds for p in mixers) > 0.9 * total.multiply_adds


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x):
        tokens = x.repeat(1, 2, 1, 1).flatten(2).mT.contiguous()
        tokens = self.heads(tokens, tokens, tokens, need_weights=False)[0][:, None].contiguous()
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)


def test_torchs_fused_attention_is_counted():
    network = Attending().eval()
    expected = 4 * 20 * 6 * 6 + 2 * (2 * 20 * 20 * 6)
    assert multiply_adds(network, 4, 5) == expected
    assert profile(network, torch.rand(1, 3, 4, 5), repeats=1).parts[0].multiply_adds == expected


def test_profile_counts_live_tensors_exactly():
    network = nn.Sequential(
        nn.Conv2d(3, 10, 1), nn.ReLU(inplace=True), nn.Conv2d(10, 4, 1), nn.Tanh()
    )
    result = profile(network, torch.rand(1, 3, 5, 5), repeats=1)
    assert [live for live, _ in result.timeline] == [1000, 1400, 800]


@pytest.mark.slow
def test_esab_memory_is_linear_and_full_attentions_is_quadratic():
    costs = profile_figures.attention_costs(torch.device("cpu"), repeats=1)
    slopes = [profile_figures.slope(*np.array(rows)[:, [0, 2]].T) for rows in costs.values()]
    assert slopes == pytest.approx([1, 2], abs=0.03)
    esab, full = profile_figures.draw_attention_costs(costs).axes[1].lines
    assert tuple(full.get_xydata()[0]) == pytest.approx(
        (1024, 2 * 1024**2 * 4 / 1e6)
    )  # two matrices
    assert esab.get_label().startswith("ESAB, slope 1.0")


def test_lam_stays_inside_a_known_receptive_field():
    layers = (
        nn.Conv2d(3, 4, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(4, 12, 5, padding=2),
        nn.PixelShuffle(2),
    )
    attribution = lam.attribute(nn.Sequential(*layers), photo(40, 40) / 255, Patch(20, 40, 16))
    rows, columns = attribution.nonzero()
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (
        20 - 3,
        27 + 3,
        10 - 3,
        17 + 3,
    )


def test_lam_sums_to_the_detectors_rise_along_the_path():
    network = scrambled(LMLT(8, 1, scale=2)).double()
    patch = Patch(16, 16, 16)
    image = np.random.default_rng(0).random((24, 24, 3))
    start, end = (lam.detector(network(lam.blurred(image, step)), patch) for step in (0, lam.STEPS))
    assert gap(lam.blurred(image, lam.STEPS)[0].permute(1, 2, 0), image) == 0
    assert lam.attribute(network, image, patch).sum() == pytest.approx(float(end - start), rel=0.03)


def test_lam_is_finite_on_a_flat_patch_and_the_index_spans_its_range():
    network = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Upsample(scale_factor=2))
    assert not lam.as_map(lam.attribute(network, np.ones((16, 16, 3)), Patch(8, 8, 16))).any()
    assert lam.diffusion_index(np.ones((10, 10))) == pytest.approx(100)
    assert lam.diffusion_index(np.diag([1.0, 0, 0, 0, 0])) == pytest.approx(4, abs=0.01)


def test_feature_maps_come_per_level_without_the_padding():
    maps = features.feature_maps(Loaded("", LMLT(8, 2)), torch.rand(1, 3, 40, 72), block=1)
    assert {name: values.shape for name, values in maps.items()} == {
        "Level 3": (5, 9),
        "Level 2": (10, 18),
        "Level 1": (20, 36),
        "Level 0": (40, 72),
        "Aggregated": (40, 72),
        "LHSB output": (40, 72),
    }


@pytest.mark.parametrize("command", ["profile", "lam", "compare"])
def test_any_architecture_goes_beside_ours(command, image, upstream_files, basicsr, saved_figures):
    subject = ["--size", "21x13"] if command == "profile" else [image]
    ours = checkpoint(ESCANet(8, 1, 2), "ours $_$.pth")
    text = basicsr(command, *subject, "-opt", *upstream_files, "--weights", ours, "-o", "f.png")
    assert re.search(r"(?s)EDSR.*SwinIR.*ours", text)
    (figure,) = saved_figures
    captions = " ".join(axes.get_xlabel() + axes.get_title("left") for axes in figure.axes)
    assert re.search(r"(?s)EDSR.*SwinIR.*ours \$_\$", captions) and pixels_of("f.png").size


def test_compare_draws_the_crops_that_it_names(image, basicsr, saved_figures):
    weights = checkpoint(scrambled(LMLT(8, 1, scale=2)))
    gt = pixels_of(image)
    text = basicsr("compare", image, "--weights", weights, "--patch", 5, 9, "--patch-size", 12)
    (_, whole), _, (caption, ours), (last, right) = panels(*saved_figures)
    assert np.array_equal(whole, gt) and last.startswith("Ground truth")
    assert np.array_equal(right, gt[9:21, 5:17])
    assert np.array_equal(ours, upscale(downscale(gt, 2), weights)[9:21, 5:17])
    assert caption.startswith(f"net\n{re.search('net: (.*? dB)', text)[1]}")


@pytest.mark.slow
def test_lam_draws_the_map_around_its_patch(basicsr, saved_figures):
    image = save_image(photo(70, 200), "wide.png")
    weights = checkpoint(LMLT(8, 1, scale=2))
    basicsr("lam", image, "--weights", weights, "--patch", 40, 20)
    (_, shown), (_, attribution) = panels(*saved_figures)
    row, column = np.unravel_index(attribution.argmax(), attribution.shape)
    assert gap(shown * 255, pixels_of(image).copy()) < 1e-9
    assert 8 <= row < 20 and 18 <= column < 30 and attribution.max() == 1
    assert (attribution[:, 70:] == lam.FAINTEST).all()  # one block cannot see past its cell


def test_profile_draws_the_peak_that_it_prints(basicsr, saved_figures):
    text = basicsr("profile", "--weights", checkpoint(LMLT(8, 1)), "--size", "99x70", "-o", "m.png")
    (axes,) = saved_figures[0].axes
    stairs = {step.get_label(): step.get_data().values.max() for step in axes.patches}
    peaks = {kind: float(re.search(rf"\({kind}\).* (\S+)", text)[1]) for kind in ("LHSB", "CCM")}
    assert {kind: stairs[kind] for kind in peaks} == pytest.approx(peaks, abs=0.051)


def test_features_draws_both_networks(image, basicsr, saved_figures):
    files = [checkpoint(kind(8, 1, scale=2), f"{kind.__name__}.pth") for kind in (LMLT, ESCANet)]
    basicsr("features", image, "--weights", *files, "--downscale", "--label", "a", "b")
    drawn = dict(panels(*saved_figures))
    small = downscale(pixels_of(image), 2)
    network = load_network(files[1]).network
    features_in = network.head(torch.from_numpy(small / np.float32(255)).permute(2, 0, 1)[None])
    assert gap(drawn["SEM output"], network.unimix[0].se_block(features_in)[0].mean(0)) < 1e-5
    assert np.array_equal(drawn["Input"], small) and drawn["Level 1"].shape == (8, 10)


def test_compare_scores_as_the_benchmarks_do(image, basicsr):
    network = {"type": "LMLT", "dim": 8, "n_blocks": 1, "scale": 2}
    weights = checkpoint(upscaler())
    text = basicsr("compare", image, "--weights", weights)
    basicsr("prepare", image, "--out", "one", "--scale", 2)
    basicsr("test", "-opt", scoring_file(Path("one"), weights, network_g=network))
    psnr = json.loads(Path("results/run/scores.json").read_text())["scores"]["Held"]["psnr"]
    assert f"net: {psnr:.2f} dB" in text


def test_compare_shows_ones_own_file_as_upscale_would_write_it(basicsr, saved_figures):
    pixels = photo(40, 520)
    weights = checkpoint(upscaler())
    flags = ["--weights", weights, "--detail", 0, 0.5, "--patch", 571, 9, "--patch-size", 30]
    basicsr("compare", save_image(pixels, "lq.png"), "--lq", *flags)
    (_, whole), *crops = panels(*saved_figures)
    expected = {
        "Bicubic": bicubic_upscale(pixels, 2),
        "net": upscale(pixels, weights),
        "Detail 0": upscale(pixels, "LMLT_Tiny_photo_x2"),
        "Detail 0.5": upscale(pixels, "LMLT_Tiny_photo_x2", detail=0.5),
    }
    assert np.array_equal(whole, pixels) and list(dict(crops)) == list(expected)
    for caption, crop in crops:
        assert gap(crop.copy(), expected[caption][9:39, 571:601].copy()) <= 1


def test_without_models_it_shows_our_weights_on_any_kind_of_file(basicsr, saved_figures):
    basicsr("compare", save_image(photo(5, 7, 2), "grey and alpha.png"), "--lq")
    _, *crops = panels(*saved_figures)
    assert list(dict(crops)) == ["Bicubic", "Detail 0", "Detail 0.5", "Detail 1", "Drawing"]
    assert {crop.shape for _, crop in crops} == {(20, 20, 3)}
    x3 = ["--weights", checkpoint(upscaler(3)), "--detail", 1, "-o", "other.png"]
    assert "not by 3" in basicsr.refuses("compare", "grey and alpha.png", "--lq", *x3)


def test_bicubic_has_its_known_score(benchmarks, basicsr):
    gt = next((benchmarks / "Set5/HR").glob("butterfly.*"))
    assert "Bicubic: 27.4" in basicsr("compare", gt, "--weights", checkpoint(upscaler()))


@pytest.mark.parametrize("command", ["lam", "compare"])
def test_impossible_figures_are_refused(command, image, basicsr):
    x2, x3 = (checkpoint(LMLT(8, 1, scale=s), f"x{s}.pth") for s in (2, 3))
    causes = {
        (x2, x3): "x2 is x2, x3 is x3",
        (x2, "--patch", 70, 0): "outside",
        (x2, "--patch", -1, 0): "outside",
        (x2, "--max-pixels", 100): "limit",
        (x2, "-o", "figure.txt"): ".png",
        (x2, "-o", image): "would overwrite input",
    }
    for words, cause in causes.items():
        assert cause in basicsr.refuses(command, image, "--weights", *words)
    assert "no block 3" in basicsr.refuses("features", image, "--weights", x2, "--block", 3)


@pytest.mark.slow
def test_report_gathers_runs_beside_the_paper(data, basicsr, saved_figures):
    assert "no finished test" in basicsr.refuses("report")
    tiny = RECIPES["LMLT_Tiny_no_gelu_x2"].network_g
    Path("five.txt").write_text("".join(f"{index}.png\n" for index in range(5)))
    runs = {"mine": tiny, "=a|b_50% & {c}": EDSR}
    for name, network in (*runs.items(), ("mine", tiny)):  # the repeat is moved aside
        weights = checkpoint(build_network(dict(network)))
        changes = {"name": name, "network_g": network, "datasets__test_1__name": "Set5"}
        changes["datasets__test_1__meta_info_file"] = "five.txt"
        basicsr("test", "-opt", scoring_file(data, weights, **changes))

    markdown = basicsr("report", "--plot", "cost.png")
    assert r"=a\|b\_50% \& {c}" in markdown
    papers, measured = (
        dots.get_offsets().tolist() for dots in saved_figures[0].axes[0].collections
    )
    score = json.loads(Path("results/mine/scores.json").read_text())["scores"]["Set5"]["psnr"]
    assert pytest.approx([58.7, 38.01], abs=0.05) in papers
    assert pytest.approx([58.7, score], abs=0.05) in measured and len(measured) == 2
    assert r"=a\textbar{}b\_50\% \& \{c\}" in basicsr("report", "--format", "latex")
    basicsr("report", "-o", "table.csv")
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert [(row["Model"], row["Source"]) for row in rows] == [
        ("'=a|b_50% & {c}", "measured"),
        ("mine", "measured"),
        ("mine", "paper"),
    ]
    assert (rows[2]["Set5 PSNR"], rows[2]["Params (K)"], rows[2]["Mult-adds (G)"]) == (
        "38.03",
        "239",
        "58.7",
    )
