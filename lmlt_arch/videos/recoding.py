"""Passes one frame through a video codec, as a degradation for training."""

from fractions import Fraction

from lmlt_arch.images.raster import Pixels
from lmlt_arch.videos.pyav import EXACT, av

CODECS = {"H.264": "libx264", "MPEG-4": "mpeg4", "MPEG-2": "mpeg2video"}


def recoded(rgb: Pixels, codec: str, qp: int) -> Pixels:
    """Takes 8 bits and even sides. `qp` is on H.264's scale, where 6 more doubles the step."""
    encoder = av.CodecContext.create(CODECS[codec], "w")
    encoder.height, encoder.width = rgb.shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 25)
    encoder.thread_count = 1
    if codec == "H.264":
        encoder.options = {"qp": str(qp), "preset": "veryfast", "x264-params": "ipratio=1"}
    else:  # their step is twice their quantizer, and H.264's is 1 at a qp of 4
        quantizer = str(min(max(round(2 ** ((qp - 4) / 6) / 2), 1), 31))
        encoder.options = {"qmin": quantizer, "qmax": quantizer}
    frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format="yuv420p", interpolation=EXACT)
    packets = encoder.encode(frame) + encoder.encode(None)
    decoder = av.CodecContext.create(encoder.codec.canonical_name, "r")
    decoder.thread_count = 1
    (decoded,) = [each for packet in (*packets, None) for each in decoder.decode(packet)]
    return decoded.to_ndarray(format="rgb24", interpolation=EXACT)
