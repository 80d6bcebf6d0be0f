"""`upscale --drawing`."""

import numpy as np
import pytest
from helpers import gap, photo, pixels_of, save_image
from PIL import Image

import lmlt_arch
from lmlt_arch.weights.names import DRAWING

PIXELS = photo(12, 20)


@pytest.mark.parametrize(("flags", "scale"), [((), 4), (("--scale", 2), 2), (("--width", 40), 2)])
def test_it_takes_the_drawing_weights_for_stills_and_animations(flags, scale, basicsr):
    save_image(PIXELS, "in/still.png")
    second = [Image.fromarray(PIXELS[::-1])]
    save_image(PIXELS, "in/moving.png", append_images=second, save_all=True)
    basicsr("upscale", "in", "-o", "out", "--drawing", *flags)
    expected = lmlt_arch.upscale(PIXELS, DRAWING[scale])
    for name in ("still", "moving"):
        assert np.array_equal(pixels_of(f"out/{name}.png")[..., :3], expected)


@pytest.mark.parametrize(
    "flags", [("--detail", 0), ("--weights", DRAWING[2]), ("--blend", 0), ("-opt", "a.yml")]
)
def test_it_goes_with_no_other_choice_of_weights(flags, basicsr, capsys):
    with pytest.raises(SystemExit):
        basicsr("upscale", save_image(PIXELS, "in.png"), "-o", "out.png", "--drawing", *flags)
    assert "--drawing picks the weights" in capsys.readouterr().err


def test_it_takes_them_for_a_video(basicsr):
    import av

    with av.open("in.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=20, height=12, pix_fmt="bgr0")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(PIXELS)) + stream.encode())
    basicsr("upscale", "in.mkv", "-o", "out.mkv", "--codec", "ffv1", "--drawing")
    with av.open("out.mkv") as container:
        frame = next(container.decode()).to_ndarray(format="rgb24")
    assert gap(frame, lmlt_arch.upscale(PIXELS, DRAWING[4])) <= 1
