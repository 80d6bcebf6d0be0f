"""docs/your_paper.md, as it is written, with fewer steps."""

import glob
import re
import shlex
import signal
import statistics
from pathlib import Path

import pytest
import torch
from forked import Forked
from helpers import (
    REPOSITORY,
    logged_steps,
    photo,
    pixels_of,
    random_backbone,
    save_image,
    saved,
    scores_of,
    weight_gap,
)
from spandrel.architectures.DCTLSA import DCTLSA

ITERATIONS = 12
SHORTER = {"2000": str(ITERATIONS), "print_freq: 100": "print_freq: 1", "gpu: 4": "gpu: 1"}


def run(words):
    with Forked(*words) as command:
        assert command.finish() and command.returncode == 0, command.text
    return command.text


def interrupted(words):
    slow = "import time, torch.optim.optimizer as o; "
    slow += "o.register_optimizer_step_post_hook(lambda *_: time.sleep(0.2))"
    with Forked(*words, prelude=slow) as command:
        command.read_until("iter:       2")
        command.process._popen._send_signal(signal.SIGINT)
        assert "Continue with --auto_resume" in command.finish()
    return logged_steps(command.text)


@pytest.mark.slow
def test_the_guide_goes_from_a_new_block_to_a_table(workspace, monkeypatch):
    # The two downloads are replaced by files of the same form, with random weights.
    monkeypatch.setenv("TORCH_HOME", str(workspace))
    random_backbone("alexnet", "hub/checkpoints/alexnet-owt-7be5be79.pth")
    for index in range(4):
        save_image(photo(130, 140, seed=index), f"photos/train/{index}.png")
    for index in range(2):
        save_image(photo(40, 44, seed=9 + index), f"photos/held_out/{index}.png")
    guide = (REPOSITORY / "docs/your_paper.md").read_text()
    logs = {}
    for language, text in re.findall(r"```(sh|python|yaml|csv)\n(.*?)```", guide, re.DOTALL):
        if language != "sh":
            for old, new in SHORTER.items():
                text = text.replace(old, new)
            Path("others.csv" if language == "csv" else text.split()[1]).write_text(text)
            continue
        for line in text.replace("\\\n", "").splitlines():
            program, *words = (
                w for word in shlex.split(line) for w in sorted(glob.glob(word)) or [word]
            )
            if program == "curl":
                torch.save(DCTLSA(upscale=2).state_dict(), words[1])
            elif words[0] == "report":
                logs["report"] = run([*words, "--rounds", "1"])
            elif words[0] == "train" and "train" not in logs:
                first = words
                steps = interrupted(words)
                assert steps + logged_steps(run(words)) == list(range(1, ITERATIONS + 1))
                assert len(steps) < ITERATIONS
                logs["train"] = run([*first, "--force_yml", "name=unbroken"])
            else:
                logs.setdefault(words[0], run(words))

    assert weight_gap(saved("gated_seed1"), saved("unbroken")) == 0
    assert all(f"{name}: " in logs["train"] for name in ("l_l1", "l_fft", "l_edge"))
    assert "importing custom/edges.py, custom/gated.py" in logs["check"]
    assert "feats.*.ccm (GatedMixer)" in logs["profile"]
    assert "its own forward, in float32, since GatedLMLT" in logs["upscale"]
    assert pixels_of("large/0.png").shape == (80, 88, 3)
    assert all(Path(name).read_bytes().startswith(b"%PDF") for name in ("cost.pdf", "crops.pdf"))

    table = Path("table.tex").read_text()
    rows = {line.split(" & ")[0]: line for line in table.splitlines() if " & x2 & " in line}
    assert rows.keys() == {"base", "gated", r"gated\_seed1+", "DCTLSA", "ShuffleMixer", "IMDN"}
    heads = table.splitlines()[2].removesuffix(r" \\").split(" & ")
    baseline = dict(zip(heads, rows["DCTLSA"].split(" & "), strict=True))
    assert baseline["Params (K)"] == "867" and float(baseline["Latency (ms)"]) > 0
    assert f"{scores_of('DCTLSA')['scores']['HeldOut']['lpips']:.4f}" in baseline["HeldOut LPIPS"]
    for name in ("base", "gated"):
        psnr = [scores_of(f"{name}_seed{seed}")["scores"]["HeldOut"]["psnr"] for seed in (1, 2)]
        shown = re.search(r"(\d+\.\d\d)}? \$\\pm\$ (\S+)", rows[name]).groups()
        expected = statistics.mean(psnr), statistics.stdev(psnr)
        assert tuple(map(float, shown)) == pytest.approx(expected, abs=0.0051)
    assert r"\textbf{38.01}" in rows["ShuffleMixer"] and r"\underline{38.00}" in rows["IMDN"]
