"""The choice between the faithful and the sharp photo weights."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import checkpoint, gap, photo, pixels_of, save_image, upscaler
from PIL import Image

import lmlt_arch
from lmlt_arch.common.errors import UserError
from lmlt_arch.weights.names import MOVING_DETAIL, PHOTO, SHARP, STILL_DETAIL

PIXELS = photo(12, 20)


def at(detail, pixels=PIXELS, scale=4):
    return lmlt_arch.upscale(pixels, lmlt_arch.load(PHOTO[scale], detail=detail))


@pytest.mark.parametrize("scale", PHOTO)
def test_a_detail_blends_the_weights_of_both_ends(scale):
    faithful, sharp = (lmlt_arch.load(names[scale]).state_dict() for names in (PHOTO, SHARP))
    for name, detail in ((SHARP[scale], 0), (PHOTO[scale], 0.25), (PHOTO[scale], 1)):
        for key, weight in lmlt_arch.load(name, detail=detail).state_dict().items():
            assert gap(weight, (1 - detail) * faithful[key] + detail * sharp[key]) < 1e-5


def test_the_command_and_python_agree(basicsr):
    file = save_image(PIXELS, "in.png")
    assert np.array_equal(lmlt_arch.upscale(PIXELS), at(STILL_DETAIL))
    assert np.array_equal(lmlt_arch.upscale(PIXELS, detail=0.4), at(0.4))
    assert np.array_equal(lmlt_arch.upscale(PIXELS, PHOTO[4]), at(0))
    for flags, expected in (
        ((), at(STILL_DETAIL)),
        (("--detail", 0), at(0)),
        (("--detail", 0.4, "--scale", 2), at(0.4, scale=2)),
        (("--detail", 0.4, "--weights", SHARP[2]), at(0.4, scale=2)),
    ):
        basicsr("upscale", file, "-o", "out.png", "--force", *flags)
        assert np.array_equal(pixels_of("out.png"), expected)


def test_each_file_of_a_folder_gets_the_default_of_its_kind(basicsr):
    deep = PIXELS[..., 0] * np.uint16(200)
    frames = [PIXELS, PIXELS[::-1]]
    save_image(PIXELS, "in/still.png")
    tifffile.imwrite("in/deep.tif", deep)
    save_image(
        frames[0], "in/moving.png", append_images=[Image.fromarray(frames[1])], save_all=True
    )
    basicsr("upscale", "in", "-o", "out")
    assert np.array_equal(pixels_of("out/still.png"), at(STILL_DETAIL))
    assert np.array_equal(pixels_of("out/moving.png")[..., :3], at(MOVING_DETAIL))
    for result in (pixels_of("out/deep.png"), lmlt_arch.upscale(deep)):
        assert np.array_equal(result, at(0, deep))
    assert np.array_equal(lmlt_arch.upscale(Path("in/deep.tif")), at(0, deep))
    assert not np.array_equal(lmlt_arch.upscale(deep, detail=1), at(0, deep))


def test_a_video_gets_the_detail_that_does_not_flicker(basicsr):
    import av

    with av.open("in.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=20, height=12, pix_fmt="bgr0")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(PIXELS)) + stream.encode())
    for flags, detail in (((), MOVING_DETAIL), (("--detail", 1), 1)):
        basicsr("upscale", "in.mkv", "-o", "out.mkv", "--codec", "ffv1", "--force", *flags)
        with av.open("out.mkv") as container:
            assert gap(next(container.decode()).to_ndarray(format="rgb24"), at(detail)) <= 1


def test_a_detail_that_cannot_apply_is_refused(basicsr, capsys):
    words = ("upscale", save_image(PIXELS, "in.png"), "-o", "out.png", "--detail")
    for wrong in (["50"], ["-0.1"], ["nan"], ["high"], ["0,5"], [1, "-opt", "test.yml"]):
        with pytest.raises(SystemExit):
            basicsr(*words, *wrong)
        assert "--detail" in capsys.readouterr().err.partition("error:")[2]
    assert "applies only to" in basicsr.refuses(*words, 1, "--weights", checkpoint(upscaler()))
    for weights, detail, cause in (
        (None, 2, "from 0 to 1"),
        (None, "1", "from 0 to 1"),
        ("LMLT_Tiny_x4", 1, "applies only to"),
        (torch.nn.Identity(), 1, "Pass it to `load`"),
    ):
        with pytest.raises(UserError, match=cause):
            lmlt_arch.upscale(PIXELS, weights, detail=detail)


def test_a_blend_can_be_exported(basicsr):
    basicsr("export", "--weights", SHARP[2], "--detail", 0.25, "-o", "blend.safetensors")
    assert np.array_equal(lmlt_arch.upscale(PIXELS, "blend.safetensors"), at(0.25, scale=2))
    other = ["--weights", "blend.safetensors", "--detail", 0.5, "-o", "again.safetensors"]
    assert "applies only to" in basicsr.refuses("export", *other)
