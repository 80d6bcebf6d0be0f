"""Describes LMLT to the rest of the package."""

from torch import nn

from lmlt_arch.archs.lmlt_arch import CCM, CELL, LHSB, LMLT, Block, Variant, WindowAttention
from lmlt_arch.families.family import Family, Packing, Striping
from lmlt_arch.families.lmlt import ncnn_form, onnx_form, packing, plain, sizes, strips


def _feature_taps(block: Block) -> dict[str, nn.Module]:
    levels = {f"Level {i}": level for i, level in reversed(list(enumerate(block.lhsb.mfr)))}
    return levels | {"Aggregated": block.lhsb.aggr, "LHSB output": block.lhsb}


def _branch_ends(block: Block) -> list[nn.Module]:
    lhsb = block.lhsb
    levels = [level.get_submodule("proj") for level in lhsb.mfr]
    attention_ends = [lhsb.aggr] if lhsb.variant.aggregation else levels
    return [*attention_ends, block.ccm.ccm[-1]]


FAMILY: Family[LMLT] = Family(
    network=LMLT,
    recognises=sizes.recognises,
    read_sizes=sizes.read_sizes,
    variant=Variant,
    blocks=lambda network: list(network.feats),
    cell=CELL,
    tiles_alike=True,
    float32_layers=lambda network: (network.to_feat, network.to_img[0]),
    onnx_form=onnx_form.build,
    ncnn_replacements={LMLT: ncnn_form.SlicingLMLT, WindowAttention: ncnn_form.UnshuffledAttention},
    last_layer="to_img.0",
    branch_ends=_branch_ends,
    plain=plain.run,
    spatial_mixer=LHSB,
    channel_mixer=CCM,
    feature_taps=_feature_taps,
    code_digest="42b94d406be0df14",
    packing=Packing("run_lmlt", lambda network: network.variant == Variant(), packing.layers),
    striping=Striping(lambda _: True, strips.run),
    training_settings=frozenset({"p", "attn_drop", "drop_path"}),
)
