"""A table compares only scores that were measured alike."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from analysis.test_report import result, rows
from analysis.test_studies import saved_figures  # noqa: F401
from helpers import UPSCALER, pixels_of, random_backbone, save_image, scores_of, scoring_file

PSNR = {"type": "calculate_psnr", "crop_border": 2, "test_y_channel": True}


@pytest.fixture
def score(data, weights, basicsr):
    def run(name, metrics, data=data, **changes):
        file = scoring_file(
            data, weights, name=name, network_g=UPSCALER, val__metrics=metrics, **changes
        )
        return basicsr("test", "-opt", file)

    return run


def filled(row):
    return [head for head, cell in list(row.items())[5:] if cell]


def test_each_protocol_has_its_own_column(score, basicsr, saved_figures):  # noqa: F811
    score("a", {"psnr": PSNR})
    assert "PSNR (RGB)" in score("b", {"psnr": PSNR | {"test_y_channel": False}})
    score("c", {"psnr": PSNR | {"crop_border": 0}})
    score("d", {"psnr": PSNR | {"type": "calculate_ssim"}})
    score("e", {"psnr": PSNR | {"type": "calculate_psnr_pt"}})
    table = rows(basicsr)
    remarks = ["", " (RGB)", " (CROP 0)", " (SSIM)", ""]
    assert list(map(filled, table)) == [[f"Held PSNR{remark}"] for remark in remarks]
    heads = [head.strip() for head in basicsr("report").splitlines()[0].split("|")]
    assert heads[6:10] == list(table[0])[5:]

    basicsr("report", "--plot", "cost.png", "--no-built-in")
    assert sorted(text.get_text() for text in saved_figures[0].axes[0].texts) == ["a", "e"]
    Path("rows.csv").rename("earlier.csv")
    for name in "bcde":
        shutil.rmtree(f"results/{name}")
    assert rows(basicsr, "--papers", "earlier.csv") == table


@pytest.mark.slow
def test_lpips_on_vgg_is_not_lpips_on_alexnet(score, basicsr):
    for net, name in (("alex", "alexnet"), ("vgg", "vgg16")):
        random_backbone(name, f"nets/{name}.pth")
        score(net, {"lpips": {"type": "calculate_lpips", "net": net, "backbone": "nets"}})
    assert list(map(filled, rows(basicsr))) == [["Held LPIPS"], ["Held LPIPS (VGG)"]]


def test_the_border_of_another_metric_is_named_where_runs_differ_in_it(score, basicsr):
    random_backbone("alexnet", "alexnet.pth")
    lpips = {"type": "calculate_lpips", "backbone": "alexnet.pth"}
    score("a", {"lpips": lpips | {"crop_border": 2}})
    assert filled(rows(basicsr)[0]) == ["Held LPIPS"]
    score("b", {"lpips": lpips})
    assert list(map(filled, rows(basicsr))) == [["Held LPIPS (CROP 2)"], ["Held LPIPS"]]


def test_an_older_score_that_did_not_compare_with_the_paper_stands_apart(basicsr):
    result("older", 30.08, paper={"Set5": {}})
    assert filled(rows(basicsr)[0]) == ["Set5 PSNR (OTHER PROTOCOL)"]


def test_other_white_levels_have_other_columns(basicsr):
    result("a", 30, white_levels={"Set5": 4095})
    assert filled(rows(basicsr)[0]) == ["Set5 PSNR"]
    result("b", 54)
    assert list(map(filled, rows(basicsr))) == [["Set5 (white 4095) PSNR"], ["Set5 PSNR"]]


@pytest.mark.parametrize("is_allowed", [False, True])
def test_scores_on_shifted_pairs_are_marked(is_allowed, score, data, basicsr):
    for file in Path(shutil.copytree(data, "shifted"), "LR_bicubic/X2").iterdir():
        save_image(np.roll(pixels_of(file), 1, axis=1), file)
    allowed = {"datasets__test_1__allow_mismatched_pairs": is_allowed}
    assert "Held (shifted pairs)" in score("a", {"psnr": PSNR}, Path("shifted"), **allowed)
    score("b", {"psnr": PSNR}, **allowed)
    assert list(map(filled, rows(basicsr))) == [["Held (shifted pairs) PSNR"], ["Held PSNR"]]


@pytest.mark.parametrize("measured", [32.18, 32.2])
def test_a_network_and_its_paper_take_one_mark(measured, basicsr):
    result("tiny", measured, paper={"Set5": {"psnr": 32.19}}, recipe="LMLT_Tiny_x2")
    assert "**" not in basicsr("report")
    result("rival", 31)
    text = basicsr("report")
    assert f"**{max(measured, 32.19):.2f}**" in text and "<ins>31.00</ins>" in text
    result("retrained", 32, paper={"Set5": {"psnr": 32.19}}, recipe="LMLT_Tiny_x2")
    text = basicsr("report")
    assert f"**{measured:.2f}**" in text and "<ins>32.00</ins>" in text


@pytest.mark.parametrize("on_luma", [False, True])
def test_the_metrics_of_tensors_agree_with_those_of_arrays(on_luma, score):
    names = ("psnr", "psnr_pt", "ssim", "ssim_pt")
    usual = PSNR | {"test_y_channel": on_luma}
    score("run", {name: usual | {"type": f"calculate_{name}"} for name in names})
    scores = scores_of()["scores"]["Held"]
    assert scores["psnr_pt"] == pytest.approx(scores["psnr"], abs=1e-3)
    assert scores["ssim_pt"] == pytest.approx(scores["ssim"], abs=1e-5)


def test_a_metric_that_fails_is_named_with_its_image(custom, data, weights, basicsr):
    custom(
        """
        @METRIC_REGISTRY.register()
        def calculate_picky(img, img2):
            return 1 / (len(img) - 50)
        """
    )
    metrics = {"psnr": PSNR, "mine": {"type": "calculate_picky", "better": "higher"}}
    file = scoring_file(data, weights, network_g=UPSCALER, val__metrics=metrics)
    text = basicsr.refuses("test", "-opt", file)
    assert "val.metrics.mine failed on" in text and "2x2.png" in text and "ZeroDivision" in text
