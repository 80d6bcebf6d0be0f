import pytest
import torch
from helpers import REPOSITORY, checkpoint, gap, logged, pairs, scrambled
from torch.nn import functional as F

import lmlt_arch
from lmlt_arch import LMLT, ESCANet
from lmlt_arch.recipes.papers import identify, paper_scores
from lmlt_arch.recipes.table import RECIPES
from lmlt_arch.weights.building import build_network
from lmlt_arch.weights.cost import count_parameters

COUNTS = {
    "LMLT_Tiny_levels1_x2": 270_444,
    "LMLT_Tiny_levels2_x2": 249_708,
    "LMLT_Tiny_levels3_x2": 242_796,
    "LMLT_Tiny_no_connection_x2": 239_340,
    "LMLT_Tiny_no_pooling_x2": 239_340,
    "LMLT_Tiny_no_pooling_no_merge_x2": 228_684,
    "LMLT_Tiny_mhsa_x2": 259_788,
    "LMLT_Tiny_no_aggregation_x2": 228_684,
    "LMLT_Tiny_no_activation_x2": 239_340,
    "LMLT_Tiny_no_aggregation_no_activation_x2": 228_684,
    "LMLT_Tiny_no_gelu_x2": 239_340,
    "LMLT_Tiny_no_pe_x2": 236_460,
    "LMLT_Tiny_rpe_x2": 243_660,
    "ESCANet_Base_no_sem_x4": 234_928,
    "ESCANet_Base_no_cem_x4": 148_948,
    "ESCANet_Base_no_esab_x4": 354_388,
    "ESCANet_Base_no_norm_x4": 351_316,
    "ESCANet_Base_shared_projection_x4": 304_468,
    "ESCANet_Base_esab_after_norm_x4": 354_388,
}
THOUSANDS = {
    "blocks4": 122,
    "blocks6": 181,
    "blocks10": 298,
    "dim24": 109,
    "dim48": 420,
    "dim72": 935,
}


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.slow
def test_a_variant_has_its_count_and_comes_back_from_its_checkpoint(name):
    network = scrambled(build_network(RECIPES[name].network_g))
    assert count_parameters(network) == COUNTS[name]
    assert identify(network) == name
    images = torch.rand(1, 3, 70, 20)
    assert gap(lmlt_arch.load(checkpoint(network))(images), network(images)) < 1e-4


@pytest.mark.parametrize("label", THOUSANDS)
def test_depths_and_widths(label):
    network = build_network(RECIPES[f"LMLT_Tiny_{label}_x2"].network_g)
    assert round(count_parameters(network) / 1000) == THOUSANDS[label]


@pytest.mark.parametrize("name", [*COUNTS, "LMLT_Tiny_blocks4_x2", "LMLT_Tiny_dim24_x2"])
@pytest.mark.slow
def test_a_variant_trains_from_its_option_file(name, data, basicsr):
    scale = RECIPES[name].scale
    roots = [f"datasets:train:{k}={v}" for k, v in pairs(data, scale=scale).items() if "root" in k]
    short = ["datasets:val=~", "datasets:train:gt_size=32", "datasets:train:batch_size_per_gpu=1"]
    short += ["datasets:train:num_worker_per_gpu=0", "network_g:n_blocks=1", "train:total_iter=6"]
    file = REPOSITORY / "options" / "ablations" / f"train_{name}.yml"
    log = basicsr("train", "-opt", file, "--force_yml", *roots, *short, "logger:print_freq=1")
    losses = logged(log, "l_pix")
    assert losses[-1] < losses[0]
    trained = lmlt_arch.load(f"experiments/{name}/models/net_g_latest.pth")
    assert trained.variant == build_network(RECIPES[name].network_g).variant


def test_every_variant_from_a_paper_has_its_printed_scores():
    ours = {name for name, recipe in RECIPES.items() if recipe.ablation and not paper_scores(name)}
    assert ours == {"ESCANet_Base_esab_after_norm_x4"}
    assert "not in the paper" in RECIPES[ours.pop()].ablation


def lhsb(**switches):
    torch.manual_seed(0)
    return scrambled(LMLT(24, 1, **switches)).feats[0].lhsb


def reach(layer, channel):
    """The input channels and pixels that one channel of the corner pixel depends on."""
    x = torch.rand(1, 24, 64, 64, requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x)[0, channel, 0, 0], x)
    channels, rows, _ = gradient[0].nonzero().T
    return set(channels.tolist()), int(rows.max()) + 1


BARE = {"aggregation": False, "gelu": False, "modulation": False}


@pytest.mark.parametrize("levels", [1, 2, 3, 4])
def test_each_level_doubles_the_reach(levels):
    assert reach(lhsb(levels=levels, **BARE), 0)[1] == 8 * 2 ** (levels - 1)


def test_the_connection_carries_coarse_levels_into_the_finest():
    assert reach(lhsb(**BARE), 23) == (set(range(24)), 64)
    assert reach(lhsb(connection=False, **BARE), 23) == (set(range(6)), 8)


def test_without_pooling_every_level_sees_one_window():
    assert reach(lhsb(pooling=False, connection=False, **BARE), 0) == (set(range(18, 24)), 8)


def test_aggregation_and_activation_are_the_steps_that_they_name():
    full = lhsb()
    x = torch.randn(1, 24, 64, 64)

    def output(**switches):
        layer = lhsb(**switches)
        layer.load_state_dict(full.state_dict(), strict=False)
        return layer(x)

    levels = output(**BARE)
    assert gap(output(), F.gelu(full.aggr(levels)) * x) < 1e-5
    assert gap(output(aggregation=False), F.gelu(levels) * x) < 1e-5
    assert gap(output(gelu=False), full.aggr(levels) * x) < 1e-5
    assert gap(output(gelu=False, modulation=False), full.aggr(levels)) < 1e-5


@pytest.mark.parametrize("position", ["lepe", "rpe", None])
def test_only_positional_encoding_tells_a_window_from_its_mirror_image(position):
    attention = lhsb(position=position).mfr[0]
    x = 3 * torch.randn(1, 6, 8, 8)
    assert (gap(attention(x.flip(3)).flip(3), attention(x)) < 1e-5) == (position is None)


def test_rpe_is_indexed_by_offset():
    attention = lhsb(position="rpe").mfr[0]
    attention.relative_bias[0, 7 + 1, 7 + 2] = 100  # look one pixel up and two to the left
    zero = torch.zeros(1, 64, 6)
    values = torch.rand(1, 64, 6)
    seen = attention.attend(zero, zero, values).view(8, 8, 6)
    assert gap(seen[1:, 2:], values.view(8, 8, 6)[:-1, :-2]) < 1e-5


def test_heads_attend_apart():
    q, k, v = torch.randn(3, 2, 64, 24)
    parts = zip(q.chunk(4, 2), k.chunk(4, 2), v.chunk(4, 2), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*part) for part in parts], dim=2)
    assert gap(lhsb(levels=1, heads=4).mfr[0].attend(q, k, v), expected) < 1e-5


def test_escanet_switches_leave_out_or_tie_what_they_name():
    full = scrambled(ESCANet(8, 1))
    x = torch.randn(1, 8, 20, 20)
    sem = full.unimix[0].se_block
    cem = full.unimix[0].ce_block

    def output(**switches):
        network = ESCANet(8, 1, **switches).requires_grad_(False)
        network.load_state_dict(full.state_dict(), strict=False)
        return network.unimix[0](x)

    assert gap(output(sem=False), x + cem(x)) == 0
    assert gap(output(cem=False), x + sem(x)) == 0
    cem[1].proj_out.load_state_dict(cem[1].proj.state_dict())
    assert gap(output(share_projection=True), full.unimix[0](x)) == 0
    unnormed = ESCANet(8, 1, layer_norm=False).unimix[0]
    assert [type(m).__name__ for m in unnormed.children()] == ["SEM", "CEM"]
    # Before its norm ESAB leaves only a trace, and after it a real change.
    assert 0 < gap(output(esab=False), output()) < 1e-4
    assert gap(output(esab_after_norm=True), output()) > 1e-2


def test_a_variant_can_start_from_published_weights_and_stays_itself():
    variant = LMLT(8, 1, gelu=False)
    for start in (LMLT(8, 1), LMLT(8, 1, connection=False)):
        variant.load_state_dict(start.state_dict())
        assert lmlt_arch.load(checkpoint(variant)).variant == variant.variant
