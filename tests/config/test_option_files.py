from pathlib import Path

import pytest
import yaml
from helpers import REPOSITORY, logged, logged_steps, train_file, tree

from lmlt_arch.config.option_file import read_option_file
from lmlt_arch.config.schema import Options, validate

SHIPPED = REPOSITORY / "options"


def test_the_shipped_files_are_the_tables(basicsr):
    basicsr("init", ".")
    shipped = {path.relative_to(REPOSITORY): text for path, text in tree(SHIPPED).items()}
    assert tree("options") == shipped, "run `make options`"
    assert len(list(SHIPPED.glob("*.yml"))) == 38


def test_they_are_plain_yaml_and_valid():
    for path in SHIPPED.rglob("*.yml"):
        assert yaml.safe_load(path.read_text()) == read_option_file(path)
        assert validate(Options, read_option_file(path)).name == path.stem.partition("_")[2]


@pytest.mark.parametrize(
    ("name", "floor", "weight"), [("LMLT_Base_x3", 1e-5, 0.05), ("ESCANet_Base_x3", 1e-6, 0.1)]
)
def test_they_hold_the_published_recipes(name, floor, weight):
    options = read_option_file(SHIPPED / f"train_{name}.yml")
    train = options["train"]
    patches = options["datasets"]["train"]
    assert (patches["gt_size"], patches["batch_size"]) == (192, 64)
    assert train["optim_g"] == {"type": "Adam", "lr": 1e-3, "betas": [0.9, 0.99], "weight_decay": 0}
    assert (train["total_iter"], train["scheduler"]["periods"]) == (500_000, [500_000])
    assert (train["scheduler"]["eta_min"], train["fft_opt"]["loss_weight"]) == (floor, weight)
    assert train["ema_decay"] == 0.999


def test_init_keeps_edits(basicsr):
    basicsr("init", "w")
    edited = Path("w/options/test_LMLT_Tiny_x2.yml")
    edited.write_text("mine")
    assert "--force" in basicsr.refuses("init", "w") and edited.read_text() == "mine"
    basicsr("init", "w", "--force")
    assert edited.read_text() != "mine"


def test_missing_data_and_weights_come_with_the_command_that_fixes_them(basicsr):
    basicsr("init", ".")
    text = basicsr.refuses("test", "-opt", "options/test_LMLT_Tiny_x4.yml")
    assert "basicsr download benchmark" in text and "basicsr download LMLT_Tiny_x4" in text
    assert len(text.splitlines()) == 3
    text = basicsr.refuses("test", "-opt", "options/test_LMLT_Small_x4.yml")
    assert "basicsr train -opt options/train_LMLT_Small_x4.yml" in text
    text = basicsr.refuses("train", "-opt", "options/train_LMLT_Large_x2.yml")
    assert "basicsr download DIV2K && basicsr prepare" in text
    assert "basicsr test" in basicsr.refuses("train", "-opt", "options/test_LMLT_Tiny_x4.yml")
    assert "basicsr train" in basicsr.refuses("test", "-opt", "options/train_LMLT_Tiny_x4.yml")


AUTHORS_STYLE = """\
name: theirs
model_type: SRModel
scale: 2
num_gpu: 1
manual_seed: 10
datasets:
  train:
    name: DF2K
    type: PairedImageDataset
    dataroot_gt: DATA/HR
    dataroot_lq: DATA/LR_bicubic/X2/
    filename_tmpl: '{}x2'
    io_backend:
      type: disk
    gt_size: 32
    use_hflip: true
    use_rot: true
    use_shuffle: true
    num_worker_per_gpu: 1
    batch_size_per_gpu: 2
    dataset_enlarge_ratio: 10
    prefetch_mode: ~
  val:
    name: Set5
    type: PairedImageDataset
    dataroot_gt: DATA/HR
    dataroot_lq: DATA/LR_bicubic/X2
    filename_tmpl: '{}x2'
    io_backend:
      type: disk
network_g: NETWORK
path:
  pretrain_network_g: ~
  strict_load_g: false
  resume_state: ~
train:
  ema_decay: 0.999
  optim_g: {type: Adam, lr: !!float 1e-3, weight_decay: 0, betas: [0.9, 0.99]}
  scheduler: {type: CosineAnnealingRestartLR, periods: [3], eta_min: !!float 1e-5}
  total_iter: 3
  warmup_iter: -1
  pixel_opt: {type: L1Loss, loss_weight: 1.0, reduction: mean}
  fft_opt: {type: FFTLoss, loss_weight: 0.05, reduction: mean}
val:
  val_freq: !!float 5e3
  save_img: false
  pbar: False
  metrics:
    psnr: {type: calculate_psnr, crop_border: 2, test_y_channel: true, better: higher}
logger:
  print_freq: 1
  save_checkpoint_freq: !!float 5e3
  use_tb_logger: true
  wandb:
    project: ~
    resume_id: ~
dist_params:
  backend: nccl
  port: 29500
"""


@pytest.mark.parametrize(
    "network",
    [
        "{type: LMLT, dim: 8, n_blocks: 1, ffn_scale: 2.0, upscaling_factor: 2, drop_rate: 0}",
        "{type: ESCANet, dim: 8, n_blocks: 1, upscaling_factor: 2, expand_rate: 2, down_rate: 8}",
    ],
)
def test_files_in_the_authors_style_run(network, data, basicsr):
    Path("a.yml").write_text(AUTHORS_STYLE.replace("DATA", str(data)).replace("NETWORK", network))
    log = basicsr("train", "-opt", "a.yml")
    assert logged_steps(log) == [1, 2, 3] and min(logged(log, "l_freq")) > 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding, data):
    clean = Path(train_file(data))
    Path("w.yml").write_text(f"# é\n{clean.read_text()}", encoding, newline="\r\n")
    assert read_option_file(Path("w.yml")) == read_option_file(clean)


@pytest.mark.parametrize(
    ("text", "value"),
    {
        "1e-3": 0.001,
        "-1": -1,
        "5E+2": 500.0,
        "!!float 2e-4": 2e-4,
        "[1, 2e3]": [1, 2000],
        "a=b": "a=b",
        "'007'": "007",
        "~": None,
        "None": None,
        "false": False,
        "[__import__('os').getcwd()]": ["__import__('os').getcwd()"],
    }.items(),
)
def test_forced_values_are_yaml(text, value):
    Path("f.yml").write_text("a: &shared {b: 0}\nc: *shared")
    assert read_option_file(Path("f.yml"), [f"a:b={text}"]) == {"a": {"b": value}, "c": {"b": 0}}


BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name: !!python/object/apply:os.mkdir [ran]", "line 1"),
        (b"name: a\nscale: 2\nname: b", "line 3: name is set twice"),
        (b"a:\n\tb: 1", "line 2"),
        (b"name: caf\xe9", "UTF-8"),
        (b"", "no options"),
        (BOMB.encode(), "100,000 values"),
        (b"#" * 1_100_000, "1 MB"),
    ],
    ids=lambda value: value[:12],
)
def test_broken_and_hostile_files_are_refused(content, cause, basicsr):
    Path("f.yml").write_bytes(content)
    text = basicsr.refuses("check", "-opt", "f.yml")
    assert "f.yml" in text and cause in text and not Path("ran").exists()


def test_a_null_is_absent_and_other_repositories_keys_are_accepted(data, basicsr):
    wandb = {"project": None, "resume_id": None, "entity": None, "tags": None}
    nulls = {"logger__wandb": wandb, "train__ema_decay": None, "datasets__val__io_backend": None}
    others = {"path__param_key": None, "val__flip_seq": True, "val__center_frame_only": True}
    assert "ready to train" in basicsr("check", "-opt", train_file(data, **nulls, **others))
    options = validate(Options, read_option_file(Path(train_file(data, path__param_key="params"))))
    assert options.path.param_key_g == "params"


def test_all_unknown_keys_are_listed_at_once(data, basicsr):
    keys = ["one", "two", "train__three", "train__four", "val__five", "datasets__val__six"]
    keys += ["logger__seven"]
    text = basicsr.refuses("check", "-opt", train_file(data, **dict.fromkeys(keys, 1)))
    assert all(f"unknown key {key.rpartition('__')[2]}." in text for key in keys)
    text = basicsr.refuses("check", "-opt", train_file(data, network_g__a=1, network_g__b=None))
    assert "unknown key a." in text and "unknown key b." in text
