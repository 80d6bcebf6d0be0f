"""Describes ESCANet to the rest of the package."""

from torch import nn

from lmlt_arch.archs.escanet_arch import CEM, SEM, Block, CoarseGrid, ESCANet, Variant
from lmlt_arch.families.escanet import indexed_grid, onnx_form, packing, plain, sizes, strips
from lmlt_arch.families.family import Family, Packing, Striping


def _feature_taps(block: Block) -> dict[str, nn.Module]:
    taps: dict[str, nn.Module] = {}
    sem = next((module for module in block.modules() if isinstance(module, SEM)), None)
    if sem:
        taps = {"Coarse branch": sem.pointwise, "Aggregated": sem.last_pointwise, "SEM output": sem}
    return taps if block.ce_block is None else taps | {"CEM output": block.ce_block}


def _branch_ends(block: Block) -> list[nn.Module]:
    ends: list[nn.Module] = [m.last_pointwise for m in block.modules() if isinstance(m, SEM)]
    for cem in (module for module in block.modules() if isinstance(module, CEM)):
        ends.append(cem.proj_out or cem.proj)
        if not cem.split and isinstance(block.ce_block, nn.Sequential):  # it adds its own input
            ends.append(block.ce_block[0])
    return ends


FAMILY: Family[ESCANet] = Family(
    network=ESCANet,
    recognises=sizes.recognises,
    read_sizes=sizes.read_sizes,
    variant=Variant,
    blocks=lambda network: list(network.unimix),
    tiles_alike=False,  # it takes means over the whole image
    float32_layers=lambda network: (network.head, network.tail[0]),
    onnx_form=onnx_form.build,
    onnx_replacements={CoarseGrid: indexed_grid.IndexedGrid},
    ncnn_unsupported_reason="ncnn's adaptive pooling works only at a fixed image size",
    last_layer="tail.0",
    branch_ends=_branch_ends,
    plain=plain.run,
    spatial_mixer=SEM,
    channel_mixer=CEM,
    feature_taps=_feature_taps,
    code_digest="a3d582cd4254aff1",
    packing=Packing("run_escanet", packing.covers, packing.layers),
    striping=Striping(strips.covers, strips.run),
    keeps_a_feature_map=True,
)
