import csv
import itertools
import json
import random
import sys
from pathlib import Path

import pytest
from analysis.test_studies import panels, saved_figures  # noqa: F401
from helpers import checkpoint, only_on_linux, photo, save_image, train_file, upscaler
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg

HEADS = "Model,Scale,Params (K),Mult-adds (G),Set5 PSNR,Set5 SSIM\n"


def result(name, psnr, folder=None, **more):
    content = {"name": name, "scale": 2, "parameters": 9000, "multiply_adds": 10**9, "paper": {}}
    file = Path("results", folder or name, "scores.json")
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(content | {"scores": {"Set5": {"psnr": psnr}}} | more))


def rows(basicsr, *words):
    basicsr("report", "-o", "rows.csv", "--force", *words)
    return list(csv.DictReader(Path("rows.csv").read_text().splitlines()))


@pytest.mark.slow
def test_only_runs_that_differ_in_nothing_but_the_seed_are_joined(custom, data, basicsr):
    code = "@ARCH_REGISTRY.register()\nclass Mine(ESCANet):\n    gain = {}\n"
    custom(code.format(1))
    runs = {
        "a_s1": ["manual_seed=1"],
        "a_s2": ["manual_seed=2", "logger:print_freq=2", "train:micro_batch_size=1"],
        "again": ["manual_seed=2"],
        "faster": ["manual_seed=3", "train:optim_g:lr=0.01"],
        "larger": ["manual_seed=4", "datasets:train:batch_size_per_gpu=3"],
        "started": ["manual_seed=5", "path:pretrain_network_g=experiments/a_s1/models/net_g_2.pth"],
        "rewritten": ["manual_seed=6"],
    }
    file = train_file(data, steps=2, network_g__type="Mine")
    for name, forced in runs.items():
        if name == "rewritten":
            custom(code.format(22))
        basicsr("train", "-opt", file, "--force_yml", f"name={name}", *forced)
        basicsr("test", "-opt", file, "--force_yml", f"name={name}")
    sources = {row["Model"]: row["Source"] for row in rows(basicsr)}
    assert sources == {"a": "mean of 2 seeds"} | dict.fromkeys(list(runs)[2:], "measured")


def test_the_best_two_of_each_scale_are_marked(basicsr):
    for seed, psnr in enumerate((30, 31, 35)):
        result(f"mine_seed{seed}_x2", psnr, experiment="e", seed=seed)
    result("tied", 32.001)
    result("second", 31.5)
    result("third", 31)
    result("x3", 40, scale=3)
    for name, error in (("low", 1), ("high", 2)):
        result(name, 0, scale=4, scores={"Set5": {"error": error}}, lower_is_better=["error"])
    text = basicsr("report")
    assert "**32.00** ± 2.65" in text and text.count("**32.00**") == 2 and r"mine\_x2" in text
    assert "<ins>31.50</ins>" in text and "/31.00 " in text and "/40.00 " in text
    assert "**1.0000**" in text and "<ins>2.0000</ins>" in text
    assert r"\textbf{32.00} $\pm$ 2.65" in basicsr("report", "--format", "latex")
    assert {row["Set5 PSNR sd"] for row in rows(basicsr)} == {"", "2.65"}


def test_other_papers_come_from_a_csv_file_and_ours_can_stay_out(basicsr):
    result("mine", 30, paper={"Set5": {"psnr": 38}})
    forms = [
        HEADS + "EDSR,x2,1370,316,37.99,0.9604\n",
        "\ufeffmodel, scale, SET5, params (k), Mult-adds (G),\r\n"
        '"EDSR", ×2, 37.99 / 0.9604,1370,316,\r\n,,\r\n',
        "sep=;\n" + HEADS.replace(",", ";") + "EDSR;x2;1370;316,0;37,99;0,9604\n",
        '"Table 2, from their paper"\t\t\n\n'
        + HEADS.replace(",", "\t")
        + "EDSR\t2\t1370\t316\t37.99\t0.9604",
        "Year,Training data,"
        + HEADS.replace("PSNR", "PSNR (dB)")
        + '2017,"DIV2K, 800",EDSR,x2,1370,316,37.99,0.9604',
    ]
    for text in forms:
        Path("others.csv").write_bytes(text.encode())
        mine, other = rows(basicsr, "--papers", "others.csv", "--no-built-in")
        assert list(other.values()) == ["EDSR", "x2", "paper", "1370", "316.0", "37.99", "0.9604"]
    Path("gaps.csv").write_text(HEADS + "EDSR,x2,1370,316,37.99,n/a\n")
    assert rows(basicsr, "--papers", "gaps.csv")[-1]["Set5 PSNR"] == "37.99"
    assert "not used: Year, Training data" in basicsr("report", "--papers", "others.csv")
    assert "**38.00**" in basicsr("report", "--papers", "others.csv")
    basicsr("report", "-o", "again.csv", "--papers", "others.csv")
    assert other in rows(basicsr, "--papers", "again.csv")

    causes = {
        HEADS.replace(",", ";") + "a;x2;1.370;1;3;4": "thousands or decimals",
        HEADS + "a,x2,1,1,37,99,0,96": "decimals with a point",
        HEADS + 'a,x2,"1,370",1,37.99,0.96': "line 2",
        HEADS + "a,two": "such as x4",
        "Model,Scale,Set5 PSRN\na,2,1.3": "Set5 PSRN is not understood",
        "Model,Scale,Set5,set5\na,2,1,2": "Two columns",
    }
    for text, cause in causes.items():
        Path("others.csv").write_text(text)
        assert cause in basicsr.refuses("report", "--papers", "others.csv")
    assert "would overwrite input" in basicsr.refuses(
        "report", "--papers", "others.csv", "-o", "others.csv"
    )


@only_on_linux("A folder has a line break in its name")
def test_every_name_is_listed_and_stays_text(basicsr):
    names = ["my_archived_run", "a_archived_20260101_120000", "two\nlines", "-1+A2", "--x"]
    for name in names:
        result(name, 30)
    result(names[0], 1, folder=f"{names[0]}_archived_20260101_120000")
    shown = {row["Model"] for row in rows(basicsr)}
    assert shown == {*names[:2], "two lines", "'-1+A2", "'--x"}
    assert len(basicsr("report").splitlines()) == 2 + 5
    latex = basicsr("report", "--format", "latex")
    assert "\ntwo lines & " in latex and "\n-{}-x & " in latex


@pytest.mark.parametrize("count", [4, 15, 60])
def test_no_label_covers_another_or_a_mark(count, basicsr, saved_figures):  # noqa: F811
    chance = random.Random(count)
    for index in range(count):
        cost = chance.choice([58 * 10**9, chance.randrange(10**9, 10**11)])
        psnr = 38 + chance.choice([0, chance.random() / 50])
        name = "n" * chance.randint(2, 30)
        result(f"{name}{index}", psnr, multiply_adds=cost, scale=2 + index % 2)
    basicsr("report", "--plot", "cost.png", "--no-built-in")
    (figure,) = saved_figures
    FigureCanvasAgg(figure).draw()
    boxes = [t.get_window_extent() for axes in figure.axes for t in axes.texts if t.get_text()]
    assert len(boxes) == count
    boxes += [axes.get_legend().get_window_extent() for axes in figure.axes]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    marks = [a.transData.transform(c.get_offsets()) for a in figure.axes for c in a.collections]
    assert not any(box.count_contains(each) for box in boxes for each in marks)


def test_a_report_reads_its_own_output_back(basicsr):
    scores = {"=Held out": {"psnr": float("inf"), "edges": 0.25}}
    result("-odd, name", 0, scores=scores)
    for seed in (1, 2):
        result(f"mine_{seed}", 30 + seed, experiment="e", seed=seed)
    first = rows(basicsr)
    Path("rows.csv").rename("first.csv")
    assert rows(basicsr, "--papers", "first.csv") == first
    Path("results").rename("earlier")
    result("zzz", 20)
    again = rows(basicsr, "--papers", "first.csv")
    assert [{key: row[key] for key in first[0]} for row in again[:2]] == first


def test_latency_memory_and_activations_are_measured_for_each_network(custom, data, basicsr):
    wide = """
    @ARCH_REGISTRY.register()
    class Wide(nn.Sequential):
        def __init__(self):
            print("chatter")
            super().__init__(nn.Conv2d(3, WIDTH, 1), nn.Conv2d(WIDTH, 12, 1), nn.PixelShuffle(2))
    WIDTH = 100
    """
    custom(wide)
    for name, changes in (("wide", {"network_g": {"type": "Wide"}}), ("ours", {})):
        file = train_file(data, steps=1, name=name, **changes)
        basicsr("train", "-opt", file)
        basicsr(
            "test",
            "-opt",
            file,
            "--force_yml",
            "val:metrics:ssim={type: calculate_ssim, crop_border: 0}",
        )
    result("old", 30.0)
    timed = ("report", "--latency", "--size", "100x50", "--rounds", 1)
    text = basicsr(*timed, "-o", "a.csv")
    assert "a 100x50 input" in text and "old gets no latency" in text
    table = {row["Model"]: row for row in csv.DictReader(Path("a.csv").read_text().splitlines())}
    assert table["wide"]["Activations (M)"] == f"{112 * 256**2 / 1e6:.2f}"
    assert table["wide"]["Memory (MB)"] == f"{4 * (115 * 5000 + 1612) / 1e6:.2f}"
    assert float(table["ours"]["Latency (ms)"]) > 0 and table["old"]["Latency (ms)"] == ""

    heads = basicsr("report", "--split").splitlines()[0]
    assert "Held PSNR " in heads and "Held SSIM " in heads and "Latency" not in heads
    again = basicsr("report", "results/old", "--papers", "a.csv", "--format", "csv")
    assert {row["Model"]: row for row in csv.DictReader(again.splitlines())}["wide"] == table[
        "wide"
    ]
    sys.modules["custom.mine"].WIDTH = 7
    assert "wide gets no latency. Its code has changed" in basicsr(*timed)


def test_a_plot_measures_all_labels_with_one_renderer(basicsr, monkeypatch):
    """Each renderer holds an image of the whole figure."""
    made = []
    init = RendererAgg.__init__
    monkeypatch.setattr(RendererAgg, "__init__", lambda *a: made.append(1) or init(*a))
    for index in range(30):
        result(f"run{index}", 30 + index / 10, multiply_adds=10**9 * (index + 1))
    basicsr("report", "--plot", "cost.png", "--no-built-in")
    assert 0 < len(made) < 6


def test_compare_takes_several_images(basicsr, saved_figures):  # noqa: F811
    files = [save_image(photo(30 + 10 * i, 40, seed=i), f"{i}.png") for i in range(2)]
    command = ("compare", *files, "--weights", checkpoint(upscaler()), "--patch-size", 8, "--force")
    text = basicsr(*command, "--patch", 1, 2, "--patch", 3, 30)
    drawn = panels(*saved_figures)
    assert len(drawn) == 8 and (drawn[7][1] == photo(40, 40, seed=1)[30:38, 3:11]).all()
    assert basicsr("compare", files[1], "--weights", "net.pth", "--force").splitlines()[1] in text
    assert "0.png" in basicsr.refuses(*command, "--patch", 3, 30)
    assert "once for each" in basicsr.refuses(*command, *["--patch", 0, 0] * 3)
