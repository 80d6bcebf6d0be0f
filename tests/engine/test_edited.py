"""A loaded model computes what it was edited to, and shows itself to what observes it."""

import copy
import functools
import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import MODEL_REGISTRY
from helpers import (
    checkpoint,
    copy_of_the_package,
    gap,
    logged,
    python,
    replace_in,
    scoring_file,
    scrambled,
    with_cpu_kernels,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from lmlt_arch import LMLT, ESCANet, load
from lmlt_arch.archs import escanet_arch, lmlt_arch
from lmlt_arch.engine.edits import code_digest
from lmlt_arch.families import FAMILIES

IMAGES = torch.rand(1, 3, 20, 70, generator=torch.Generator().manual_seed(0))
OWN = "its own forward"


@pytest.fixture(params=["", "off"], ids=["kernel", "strips"])
def either_back_end(request, monkeypatch):
    monkeypatch.setenv("LMLT_ARCH_KERNEL", request.param)


def copies(kind):
    """A loaded model that has run once, and the same network straight from its arch file."""
    network = scrambled(kind(8, 2))
    model = load(checkpoint(network))
    assert OWN not in model.describe() and 0 < gap(model(IMAGES), network(IMAGES)) < 1e-5
    return model, network


def put(path, value):
    parent, _, name = path.rpartition(".")
    return lambda m: setattr(m.get_submodule(parent), name, copy.deepcopy(value))


def at(path, change):
    return lambda m: change(m.get_submodule(path))


def reverse_keys(sequence):
    sequence._modules = dict(reversed(sequence._modules.items()))


def patch_method(module):
    module.forward = lambda x: x


CCM = "feats.1.ccm.ccm"
SEM = "unimix.1.se_block.1"
X2_ENDING = nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2)).eval()
EDITS = {
    "another activation": (LMLT, put(f"{CCM}.1", nn.ReLU().eval())),
    "another scale": (LMLT, put("to_img", X2_ENDING)),
    "another shuffle": (ESCANet, put("tail.1.upscale_factor", 2)),
    "another kernel size": (LMLT, put(f"{CCM}.0", nn.Conv2d(8, 16, 5, padding=2).eval())),
    "another width in one block": (LMLT, put("feats.1.ccm", lmlt_arch.CCM(8, 24).eval())),
    "no bias": (LMLT, put("to_feat.bias", None)),
    "no norm": (LMLT, put("feats.0.norm2", nn.Identity().eval())),
    "no SEM": (ESCANet, put("unimix.0.se_block", None)),
    "no blocks": (LMLT, put("feats", nn.Identity().eval())),
    "tanh in GELU": (LMLT, put(f"{CCM}.1.approximate", "tanh")),
    "epsilon": (ESCANet, put(f"{SEM}.layernorm.eps", 0.5)),
    "padding": (ESCANet, put("head.padding_mode", "circular")),
    "heads": (LMLT, put("feats.0.lhsb.mfr.0.heads", 2)),
    "a block's switches": (LMLT, put("feats.0.lhsb.variant", lmlt_arch.Variant(gelu=False))),
    "ESAB's place": (ESCANet, put(f"{SEM}.esab_after_norm", True)),
    "a layer more": (ESCANet, at("unimix", lambda blocks: blocks.append(nn.Tanh().eval()))),
    "another order": (LMLT, at("feats", reverse_keys)),
    "an instance's forward": (LMLT, at("feats.0.ccm", patch_method)),
    "dropout at test time": (LMLT, put("feats.0.lhsb.mfr.0.drop", nn.Dropout(0.5))),
    "a parametrization": (LMLT, at(f"{CCM}.2", parametrizations.spectral_norm)),
    "a hook": (LMLT, at("feats.0", lambda m: m.register_forward_hook(lambda _, x, y: 2 * y))),
    "a pre-hook": (ESCANet, at(SEM, lambda m: m.register_forward_pre_hook(lambda _, x: -x[0]))),
}


@pytest.mark.parametrize(("kind", "edit"), EDITS.values(), ids=EDITS)
def test_an_edit_takes_effect(kind, edit, either_back_end):
    model, network = copies(kind)
    before = network(IMAGES)
    outputs = []
    for module in (model, network):
        torch.manual_seed(1)
        edit(module)
        outputs.append(module(IMAGES))
    assert torch.equal(*outputs) and not torch.equal(outputs[1], before)
    assert OWN in model.describe()


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_no_setting_of_any_module_changes_unseen(kind):
    model = load(checkpoint(kind(8, 1)))
    seen = set()
    without_effect = {
        *vars(nn.Module()),
        "p",
        "attn_drop",
        "drop_path",
        *model.forward.attributes(),
    }
    for path, module in model.named_modules():
        for name in vars(module).keys() - without_effect:
            value = vars(module)[name]
            vars(module)[name] = torch.ones(2)
            assert f"{path or 'its top level'} was changed" in model.describe(), name
            vars(module)[name] = value
            seen.add(name)
    assert {"eps", "dilation", "groups", "variant", "scale"} <= seen
    assert "fused CPU kernel" in model.describe()


def test_edits_that_leave_a_network_of_the_family_keep_the_fast_path(either_back_end):
    model, network = copies(LMLT)
    edits = [
        at("feats", lambda blocks: blocks.append(blocks[0])),
        at("feats", lambda blocks: blocks.__setitem__(2, blocks[1])),  # the same set of weights
        at("feats", lambda blocks: blocks.__delitem__(0)),
        put(f"{CCM}.1", nn.GELU().eval()),
        put("feats.0.note", "mine"),
    ]
    for edit in edits:
        edit(model)
        edit(network)
        assert OWN not in model.describe() and gap(model(IMAGES), network(IMAGES)) < 1e-5


def test_every_round_of_pruning_counts(either_back_end):
    model, network = copies(LMLT)
    layers = [module.get_submodule(f"{CCM}.0") for module in (model, network)]
    for _ in range(2):
        before = model(IMAGES)
        for layer in layers:
            prune.l1_unstructured(layer, "weight", 0.4)
        assert torch.equal(model(IMAGES), network(IMAGES)) and gap(model(IMAGES), before) > 1e-3
    prune.remove(layers[0], "weight")
    assert OWN not in model.describe() and gap(model(IMAGES), network(IMAGES)) < 1e-5


def test_an_edited_model_may_take_other_images():
    model, _ = copies(LMLT)
    model.to_feat = nn.Conv2d(1, 8, 3, padding=1).requires_grad_(False)
    assert model(IMAGES[:, :1]).shape == (1, 3, 80, 280)


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_observers_see_what_they_see_of_the_network(kind, either_back_end):
    def hooks(module):
        calls = []
        with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
            module(IMAGES)
        return len(calls)

    def flops(module):
        with FlopCounterMode(display=False) as counter:
            module(IMAGES)
        return counter.get_total_flops()

    def convolutions(module):
        calls = []

        class Mode(TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), keywords=None):
                calls.append(function)
                return function(*arguments, **keywords or {})

        with Mode():
            module(IMAGES)
        return calls.count(torch.conv2d)

    def tangent(module):
        with forward_ad.dual_level():
            output = module(forward_ad.make_dual(IMAGES, torch.ones_like(IMAGES)))
            return float(forward_ad.unpack_dual(output).tangent.abs().sum())

    model, network = copies(kind)
    for observe in (hooks, flops, convolutions, tangent):
        assert observe(model) == observe(network) > 0, observe
    assert OWN not in model.describe()


def test_a_default_device_a_copy_and_a_pickle_keep_the_fast_path():
    model, _ = copies(ESCANet)
    expected = model(IMAGES)
    file = io.BytesIO()
    torch.save(model, file)
    for same in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with torch.device("cpu"), torch.inference_mode():
            assert torch.equal(same(IMAGES), expected)


@pytest.mark.parametrize(
    ("kind", "owner", "name", "value"),
    [
        (LMLT, lmlt_arch.CCM, "forward", lambda _, x: x),
        (LMLT, lmlt_arch.CCM, "__call__", lambda _, x: x),
        (LMLT, lmlt_arch, "pool", nn.functional.avg_pool2d),
        (LMLT, nn.GELU, "forward", lambda _, x: x.relu()),
        (LMLT, nn.functional, "gelu", lambda x, approximate=None: x.relu()),
        (ESCANet, nn.LayerNorm, "forward", lambda _, x: x),
        (ESCANet, escanet_arch, "POOLING", 4),
        (ESCANet, escanet_arch.ESAB, "alpha", 40),
    ],
)
def test_patched_code_runs(kind, owner, name, value, monkeypatch, warnings_logged):
    model, network = copies(kind)
    before = model(IMAGES)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value, raising=False)
        assert gap(model(IMAGES), network(IMAGES)) < 1e-5 < 1e-3 < gap(model(IMAGES), before)
        assert (
            "fused" not in model.describe()
            and "Not using the fused CPU kernel" in warnings_logged[0]
        )
    assert torch.equal(model(IMAGES), before)


@pytest.mark.parametrize("owner", [LMLT, lmlt_arch.CCM, nn.Conv2d, ESCANet])
def test_a_patch_that_acts_only_on_large_inputs_runs(owner, monkeypatch, warnings_logged):
    usual = owner.forward

    @functools.wraps(usual)
    def forward(module, x):
        return usual(module, x) * (0.5 if x.shape[-1] > 200 else 1)

    model, network = copies(ESCANet if owner is ESCANet else LMLT)
    images = torch.rand(1, 3, 9, 260)
    before = model(images)
    monkeypatch.setattr(owner, "forward", forward)
    assert gap(model(images), network(images)) < 1e-5 < 1e-3 < gap(model(images), before)
    assert f"{owner.__name__}.forward was patched" in warnings_logged[0]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_each_family_knows_the_digest_of_its_arch_file(family):
    """After an edit, bring the back ends up to date, and then put this digest into the family."""
    assert family.code_digest == code_digest(family.arch)


def test_a_patched_constructor_is_not_taken_for_the_family(monkeypatch):
    """As tools do that make textures tile."""
    network = scrambled(ESCANet(10, 1))
    build = nn.Conv2d.__init__
    with monkeypatch.context() as patch:
        patch.setattr(
            nn.Conv2d, "__init__", lambda *a, **k: build(*a, **k, padding_mode="circular")
        )
        model = load(checkpoint(network))
        first = model(IMAGES)
    assert torch.equal(model(IMAGES), first) and gap(first, network(IMAGES)) > 1e-2


EDITED_FILE = """
import torch, lmlt_arch
from lmlt_arch.recipes.papers import identify
x = torch.rand(1, 3, 70, 130)  # two strips
for kind in (lmlt_arch.LMLT, lmlt_arch.ESCANet):
    network = kind().eval()
    torch.save(network.state_dict(), "net.pth")
    model = lmlt_arch.load("net.pth")
    assert (model(x) - network(x)).abs().max() < 1e-5
    print("Result:", identify(network), model.describe())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.feats(shallow) + shallow", "self.feats[:7](shallow) + shallow"),
        ("self.feats(shallow) + shallow", "self.feats(shallow) + shallow * (x.shape[3] < 150)"),
        ("q * d**-0.5", "q * d**-1"),
        ("nn.GELU(), nn.Conv2d(hidden", "nn.SiLU(), nn.Conv2d(hidden"),
        ("nn.Conv2d(dim, hidden, 3, padding=1)", "nn.Conv2d(dim, hidden, 5, padding=2)"),
    ],
)
def test_an_edited_arch_file_runs_as_it_is_written_and_a_reworded_one_stays_fast(old, new):
    package, environment = copy_of_the_package("checkout")
    replace_in(package / "archs/lmlt_arch.py", old, new)
    replace_in(package / "archs/escanet_arch.py", "The channel module:", "In other words:")
    text = python(EDITED_FILE, env=environment)
    edited, reworded = (line for line in text.splitlines() if line.startswith("Result:"))
    assert edited.startswith("Result: None the PyTorch") and "Not using the fused CPU" in text
    assert reworded.startswith("Result: ESCANet_Base_x4 the fused CPU kernel")


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_an_edit_that_sees_the_whole_image_is_not_cut_into_strips(kind, monkeypatch):
    norm = (lmlt_arch if kind is LMLT else escanet_arch).ChannelNorm
    usual = norm.forward
    monkeypatch.setattr(norm, "forward", lambda m, x: usual(m, x - x.mean((2, 3), keepdim=True)))
    network = scrambled(kind(8, 1))
    images = torch.rand(1, 3, 200, 200)
    images[:, :, :100] /= 4
    assert gap(load(checkpoint(network))(images), network(images)) < 1e-5


def python_calls(function):
    calls = []
    sys.setprofile(lambda _, event, __: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls.count("call")


@pytest.mark.parametrize("kind", [LMLT, ESCANet])
def test_the_python_work_of_a_call_does_not_grow_with_the_network(kind):
    small, large = (load(checkpoint(kind(8, blocks))) for blocks in (1, 12))
    small(IMAGES)
    large(IMAGES)
    assert python_calls(lambda: large(IMAGES)) <= python_calls(lambda: small(IMAGES)) + 5 < 120


STORAGE_EDITS = {
    "new data": lambda conv: setattr(conv.weight, "data", 2 * conv.weight.data),
    "a view": lambda conv: setattr(conv.weight, "data", conv.weight.data.transpose(2, 3)),
    "a new parameter": lambda conv: setattr(conv, "bias", nn.Parameter(conv.bias + 1, False)),
    "shared memory": lambda conv: conv.weight.share_memory_().mul_(2),
    "channels-last": lambda conv: conv.to(memory_format=torch.channels_last).weight.mul_(2),
}


@pytest.mark.parametrize("edit", STORAGE_EDITS.values(), ids=STORAGE_EDITS)
def test_weights_that_move_in_memory_are_followed(edit):
    model, network = copies(LMLT)
    before = model(IMAGES)
    for module in (model, network):
        edit(module.get_submodule(f"{CCM}.0"))
    assert gap(model(IMAGES), network(IMAGES)) < 1e-5 < 1e-3 < gap(model(IMAGES), before)
    assert "fused CPU kernel" in model.describe()


def test_a_copy_computes_with_its_own_weights():
    model, _ = copies(LMLT)
    expected = model(IMAGES)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.to_img[0].bias.add_(1)
        assert gap(other(IMAGES), expected + 1) < 1e-5 and torch.equal(model(IMAGES), expected)


@pytest.mark.slow
def test_a_loaded_model_can_be_traced_compiled_and_exported():
    model, network = copies(LMLT)
    programs = [
        torch.jit.trace(model, IMAGES),
        torch.compile(model, backend="eager", fullgraph=True),
        torch.export.export(model, (IMAGES,), dynamic_shapes={"x": {}}).module(),
    ]
    assert all(gap(program(IMAGES), network(IMAGES)) < 1e-6 for program in programs)
    assert "fused CPU kernel" in model.describe()


def test_scoring_follows_an_edit_that_a_model_class_makes(data, basicsr, monkeypatch):
    class Brighter(SRModel):
        def __init__(self, opt):
            super().__init__(opt)
            self.net_g.tail.append(nn.Sigmoid())

    monkeypatch.setitem(MODEL_REGISTRY._obj_map, "Brighter", Brighter)
    weights = checkpoint(ESCANet(8, 1, 2))
    unmodified, edited = (
        basicsr("test", "-opt", scoring_file(data, weights, model_type=name))
        for name in ("SRModel", "Brighter")
    )
    assert "fused CPU kernel" in unmodified and "tail was changed" in edited
    assert logged(edited, "# psnr")[0] > logged(unmodified, "# psnr")[0] + 1
    assert Path("results/run/scores.json").exists()


PATH_Q = "unimix.0.ce_block.1.path_q"
TRAINING_EDITS = {
    "padding": (LMLT, put("feats.0.ccm.ccm.0.padding_mode", "reflect")),
    "no bias": (LMLT, put("feats.0.ccm.ccm.0.bias", None)),
    "an activation between": (ESCANet, at(PATH_Q, lambda path: path.insert(2, nn.ReLU()))),
    "a hook between": (
        ESCANet,
        at(f"{PATH_Q}.1", lambda m: m.register_forward_hook(lambda _, x, y: y.relu())),
    ),
}


@pytest.mark.parametrize(("kind", "edit"), TRAINING_EDITS.values(), ids=TRAINING_EDITS)
def test_the_fast_training_step_follows_a_later_edit(kind, edit):
    network = kind(8, 1)
    fast = with_cpu_kernels(copy.deepcopy(network))
    before = network(IMAGES).detach()
    edit(fast)
    edit(network)
    ours = fast(IMAGES).detach()
    right = network(IMAGES).detach()
    assert gap(ours, right) < 1e-5 < 1e-3 < gap(right, before)
