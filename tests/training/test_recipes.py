"""Optimizers, schedulers, several sets and stages. Each has to resume exactly."""

import inspect
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from forked import two_ranks
from helpers import (
    checkpoint,
    logged,
    logged_steps,
    pairs,
    photo,
    resumed_gap,
    save_image,
    saved,
    train_file,
    upscaler,
    weight_gap,
)

from lmlt_arch.training import Request
from lmlt_arch.training.loader import training_batches
from lmlt_arch.training.plan import planned

NO_VALIDATION = {"datasets__val": None}
# Like Adan, it counts its steps in the parameter group, and not in its state.
OWN = """
class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, pace=1.0):
        super().__init__(params, {"lr": lr, "pace": pace, "drift": 0.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            group["drift"] += 0.5
            for weight in group["params"]:
                size = group["lr"] * group["pace"] / (group["step"] + group["drift"])
                weight -= size * weight.grad.sign()

class Halving(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [group["lr"] / 2 for group in self.optimizer.param_groups]
"""
SCHEDULERS = [
    {"type": "StepLR", "step_size": 3.0, "gamma": 0.5},
    {"type": "ExponentialLR", "gamma": 0.9},
    {"type": "CosineAnnealingLR", "T_max": 8, "eta_min": 1e-5},
    {"type": "CosineAnnealingWarmRestarts", "T_0": 2, "T_mult": 2},
    {"type": "OneCycleLR", "max_lr": 0.01, "total_steps": 8},
    {"type": "CyclicLR", "base_lr": 1e-4, "max_lr": 0.01, "step_size_up": 3},
    {
        "type": "SequentialLR",
        "milestones": [3],
        "schedulers": [
            {"type": "LinearLR", "start_factor": 0.1, "total_iters": 3},
            {"type": "PolynomialLR", "total_iters": 5},
        ],
    },
]


def by_hand(optimizer, section):
    arguments = {key: value for key, value in section.items() if key != "type"}
    if "schedulers" in arguments:
        arguments["schedulers"] = [by_hand(optimizer, each) for each in arguments["schedulers"]]
    return getattr(torch.optim.lr_scheduler, section["type"])(optimizer, **arguments)


@pytest.mark.parametrize("section", SCHEDULERS, ids=lambda section: section["type"])
def test_torchs_schedulers_give_their_own_rates(section, data, basicsr):
    optimizer = torch.optim.Adam([torch.zeros(1)], 0.002)
    rates = []
    scheduler = by_hand(optimizer, section)
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    gap, log = resumed_gap(basicsr, train_file(data, train__scheduler=section, **NO_VALIDATION))
    assert gap == 0 and logged(log, ", lr") == pytest.approx(rates, rel=1e-3)


@pytest.mark.parametrize("name", ["Adagrad", "Adafactor", "ASGD", "Rprop", "Adadelta"])
def test_torchs_optimizers(name, data, basicsr):
    file = train_file(data, train__optim_g={"type": name, "lr": 0.002}, **NO_VALIDATION)
    assert resumed_gap(basicsr, file)[0] == 0 < weight_gap(saved(step=4), saved())


def test_ones_own_need_no_decorator(custom, data, basicsr):
    custom(OWN)
    own = {
        "train__optim_g": {"type": "Counting", "lr": 0.5},
        "train__scheduler": {"type": "Halving"},
    }
    file = train_file(data, **own, **NO_VALIDATION)
    gap, log = resumed_gap(basicsr, file)
    assert gap == 0 and logged(log, ", lr")[:2] == [0.25, 0.125]
    for forced, message in (("type=Countin", "Did you mean Counting"), ("pase=1", "mean pace")):
        assert message in basicsr.refuses(
            "check", "-opt", file, "--force_yml", f"train:optim_g:{forced}"
        )


def test_a_model_may_supply_its_optimizer(custom, data, basicsr):
    custom("""
    @MODEL_REGISTRY.register()
    class Supplying(SRModel):
        def get_optimizer(self, optim_type, params, lr, **settings):
            return {"heavy_ball": torch.optim.SGD}[optim_type](params, lr, momentum=0.9)
    """)
    optimizer = {"type": "heavy_ball", "lr": 0.01}
    file = train_file(data, model_type="Supplying", train__optim_g=optimizer, **NO_VALIDATION)
    assert resumed_gap(basicsr, file)[0] == 0


def test_a_state_that_could_not_be_loaded_is_refused_before_the_run(custom, data, basicsr):
    custom("""
    import fractions
    class Exotic(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"share": fractions.Fraction(1, 3)}
    """)
    file = train_file(data, train__optim_g={"type": "Exotic", "lr": 0.1})
    assert "could not be resumed" in basicsr.refuses("train", "-opt", file)
    assert not Path("experiments/run").exists()


def test_a_schedule_that_ends_early_is_refused(data, basicsr):
    file = train_file(data, train__scheduler=SCHEDULERS[4] | {"total_steps": 6})
    assert "the steps of train.scheduler end at 6" in basicsr.refuses("train", "-opt", file)


PLATEAU = {"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5, "threshold": 0.9}


def test_a_plateau_follows_the_first_score(data, basicsr):
    file = train_file(data, train__scheduler=PLATEAU, val__val_freq=2)
    gap, log = resumed_gap(basicsr, file)
    assert gap == 0 and logged(log, ", lr") == [2e-3] * 4 + [1e-3] * 2 + [5e-4] * 2
    for forced, message in (
        ("train:scheduler:mode=min", "it follows psnr, so this must be max"),
        ("val:metrics:psnr:crop_border=0", "trained with other settings"),
    ):
        assert message in basicsr.refuses(
            "train", "-opt", file, "--auto_resume", "--force_yml", forced
        )


def batches_of(file, count):
    with (
        planned(Request(Path(file))) as plan,
        training_batches(plan, range(count), torch.device("cpu")) as batches,
    ):
        return list(batches)


@pytest.fixture
def two_sets(data, basicsr):
    """Eight photos in an LMDB, and two in folders."""
    for index in range(2):
        save_image(photo(48, 48, seed=20 + index), f"photos/{index}.png")
    basicsr("prepare", "photos", "--out", "few", "--scale", 2)
    sections = pairs(data, lmdb=True), pairs(Path("few"))
    return {
        f"datasets__train__{k}": [s[k] for s in sections] for k in ("dataroot_gt", "dataroot_lq")
    }


@pytest.mark.parametrize(("weights", "share"), [(None, 0.2), ([1, 3], 0.75)])
def test_several_sets_are_drawn_by_their_size_or_weight(weights, share, two_sets, data, basicsr):
    changes = two_sets | NO_VALIDATION | {"datasets__train__sampling_weights": weights}
    batches = batches_of(train_file(data, steps=200, **changes), 200)
    paths = Counter(path for batch in batches for path in batch["gt_path"])
    drawn = sum(count for path, count in paths.items() if path.startswith("few")) / 400
    assert len(paths) == 10 and drawn == pytest.approx(share, abs=0.06 if weights else 0)
    gap, log = resumed_gap(
        basicsr, train_file(data, **changes, datasets__train__num_worker_per_gpu=1)
    )
    assert gap == 0 and f"{share:.1%} from few/HR" in log


def test_a_set_of_several_may_move_but_not_change(two_sets, data, basicsr):
    basicsr("train", "-opt", train_file(data, **two_sets))
    shutil.move("few", "moved")
    moved = {key: [a, b.replace("few", "moved")] for key, (a, b) in two_sets.items()}
    file = train_file(data, **moved)
    basicsr("check", "-opt", file, "--auto_resume")
    Path("moved/HR/1.png").unlink()
    assert "images of datasets.train have changed" in basicsr.refuses(
        "check", "-opt", file, "--auto_resume"
    )


def test_several_sets_of_photos_are_degraded(two_sets, data, basicsr):
    section = {"name": "Mix", "type": "DamagedPhotoDataset", "damage": "photo", "gt_size": 32}
    section |= {"dataroot_gt": two_sets["datasets__train__dataroot_gt"], "batch_size": 2}
    file = train_file(data, datasets__train=section | {"num_worker_per_gpu": 0}, **NO_VALIDATION)
    assert resumed_gap(basicsr, file)[0] == 0


@pytest.mark.parametrize(
    ("forced", "message"),
    [
        ("datasets:train:dataroot_lq=one", "dataroot_gt names 2 sets, and dataroot_lq 1"),
        ("datasets:train:sampling_weights=[1, 2, 3]", "and sampling_weights 3"),
        ("datasets:train:sampling_weights=[1, 0]", "greater than 0"),
        ("datasets:train:dataroot_gt=[few/HR, gone]", "there is no folder gone"),
        ("datasets:train:dataroot_gt=[few/HR, 7]", "Put it in quotes"),
        ("datasets:val={name: a, dataroot_gt: [a, b]}", "Give each its own section"),
    ],
)
def test_wrong_lists_are_refused(forced, message, two_sets, data, basicsr):
    assert message in basicsr.refuses(
        "check", "-opt", train_file(data, **two_sets), "--force_yml", forced
    )


STAGES = [
    {"after_iter": 3, "gt_size": 40, "batch_size": 3},
    {"after_iter": 4, "losses": [{"type": "MSELoss"}, {"type": "L1Loss", "teacher": "net.pth"}]},
    {"after_iter": 6, "gt_size": 52, "batch_size_per_gpu": 1},
]


def test_stages_change_patches_batches_and_losses_at_their_iterations(data, basicsr):
    checkpoint(upscaler())
    file = train_file(data, train__stages=STAGES, datasets__train__num_worker_per_gpu=1)
    batches = batches_of(file, 8)
    shapes = [(len(batch["gt"]), batch["gt"].shape[-1]) for batch in batches]
    assert shapes == [(2, 32)] * 3 + [(3, 40)] * 3 + [(1, 52)] * 2
    first_pass = [path for batch in batches for path in batch["gt_path"]][:8]
    assert len(set(first_pass)) == 8, "a stage goes on with the pass that it finds"
    gap, log = resumed_gap(basicsr, file)
    assert gap == 0 and "4 of 8 images are smaller than gt_size 52" in log
    lines = [line for line in log.splitlines() if logged_steps(line)]
    assert ["l_pix" in line and "l_freq" in line for line in lines] == [True] * 4 + [False] * 4
    assert ["l_mse" in line and "l_l1" in line for line in lines] == [False] * 4 + [True] * 4


def test_only_a_stage_that_has_not_begun_may_change_on_resuming(data, basicsr):
    longer = {"train__scheduler__periods": [12], "train__total_iter": 12}
    basicsr("train", "-opt", train_file(data, train__scheduler__periods=[12]))
    file = train_file(data, train__stages=[{"after_iter": 7, "gt_size": 40}], **longer)
    assert "stages.0.gt_size was" in basicsr.refuses("train", "-opt", file, "--auto_resume")
    file = train_file(data, train__stages=[{"after_iter": 8, "gt_size": 40}], **longer)
    assert logged_steps(basicsr("train", "-opt", file, "--auto_resume")) == [9, 10, 11, 12]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"gt_size": 33}, "With train.stages.0:\n    datasets.train.gt_size: 33 is not a multiple"),
        ({"gt_size": 100}, "larger than every image"),
        ({"batch_size": 99}, "fewer than a batch of 99"),
        ({"losses": [{"type": "L1Los"}]}, "Did you mean L1Loss"),
        ({"losses": [{"type": "MSSSIMLoss"}]}, "needs patches of more than 160"),
        ({"lr": 0.1}, "train.stages.0: unknown key lr"),
    ],
    ids=str,
)
def test_a_fault_in_a_later_stage_is_found_before_the_run(stage, message, data, basicsr):
    file = train_file(data, train__stages=[{"after_iter": 6} | stage])
    assert message in basicsr.refuses("train", "-opt", file)
    assert not Path("experiments/run").exists()


@pytest.mark.slow
def test_two_processes_share_stages_and_a_plateau(data):
    stages = [{"after_iter": 3, "gt_size": 40, "batch_size": 2, "losses": [{"type": "MSELoss"}]}]
    file = train_file(data, train__stages=stages, train__scheduler=PLATEAU, val__val_freq=2)
    shown = inspect.cleandoc("""
        import torch.optim.optimizer as o
        o.register_optimizer_step_post_hook(lambda x, *_: print("rate:", x.param_groups[0]["lr"]))
    """)
    for rank in two_ranks("train", "-opt", file, prelude=shown):
        assert logged(rank.finish(), "rate")[-8:] == [2e-3] * 4 + [1e-3] * 2 + [5e-4] * 2, rank.text
        assert rank.returncode == 0
