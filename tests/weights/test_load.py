import os
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import checkpoint, gap, scrambled

from lmlt_arch import LMLT, ESCANet, load

IMAGES = torch.rand(1, 3, 9, 11)


def test_shape_is_read_off_the_weights():
    chance = random.Random(0)
    for _ in range(24):
        shape = (4 * chance.randint(1, 6), chance.randint(1, 3))
        ratio = chance.uniform(0.5, 3)
        scale = chance.randint(1, 5)
        layout = chance.choice(["split", "wide"])
        norm = chance.random() < 0.5
        escanet = ESCANet(*shape, scale, expand_rate=ratio, layout=layout, layer_norm=norm)
        network = scrambled(chance.choice([LMLT(*shape, ratio, scale), escanet]))
        loaded = load(checkpoint(network))
        assert isinstance(loaded, type(network)) and loaded.scale == scale
        assert loaded.state_dict().keys() == network.state_dict().keys()
        assert gap(loaded(IMAGES), network(IMAGES)) < 1e-4


def test_every_wrapping_gives_the_same_network():
    network = scrambled(LMLT(8, 1))
    other = LMLT(8, 1).state_dict()
    state = network.state_dict()
    prefixed = {f"module.{key}": value for key, value in state.items()}
    compiled = {f"_orig_mod.{key}": value for key, value in prefixed.items()}
    contents = [state, prefixed, {"params": compiled}, {"params": other, "params_ema": state}]
    for index, content in enumerate(contents):
        torch.save(content, f"{index}.pth", _use_new_zipfile_serialization=index > 0)
    safetensors.torch.save_file(prefixed, "4.safetensors")
    for file in Path().glob("?.*"):
        assert gap(load(file)(IMAGES), network(IMAGES)) < 1e-5


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickled_code_is_never_run():
    torch.save({"params": Trap()}, "trap.pth")
    with pytest.raises(ValueError, match="trap.pth.*never loaded"):
        load("trap.pth")
    assert not Path("sprung").exists()


def test_bad_files_are_named():
    state = LMLT(8, 1).state_dict()
    whole = Path(checkpoint(LMLT(8, 1))).read_bytes()
    middle = len(whole) * 3 // 4
    Path("cut.pth").write_bytes(whole[:middle])
    Path("flipped.pth").write_bytes(whole[:middle] + bytes(64) + whole[middle + 64 :])
    Path("empty.safetensors").touch()
    Path("page.pth").write_text("<html>Not found</html>")
    torch.save({"conv.weight": torch.ones(2)}, "foreign.pth")
    torch.save({k: v for k, v in state.items() if k != "feats.0.norm2.bias"}, "partial.pth")
    torch.save(state | {"to_feat.bias": torch.full((8,), torch.nan)}, "nan.pth")
    causes = {
        "cut.pth": "corrupt",
        "flipped.pth": "corrupt",
        "empty.safetensors": "corrupt",
        "page.pth": "not a checkpoint",
        "foreign.pth": "neither",
        "partial.pth": "norm2.bias",
        "nan.pth": "not finite",
        "absent.pth": "no file",
        "LMLT_Tiny_x5": "Did you mean",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause) as error:
            load(name)
        assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "kind"), [("m.ONNX", "ONNX"), ("m.param", "ncnn"), ("m.bin", "ncnn")]
)
def test_a_model_for_another_runtime_is_named(name, kind, tmp_path):
    for file in (name, "m.param"):
        (tmp_path / file).write_bytes(b"7767517\n")
    with pytest.raises(ValueError, match=f"is an {kind} model"):
        load(name)
