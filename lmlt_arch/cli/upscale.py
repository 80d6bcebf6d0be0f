"""Upscale photos, drawings, folders of them, and videos."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import closing
from dataclasses import fields
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from lmlt_arch.cli.arguments import (
    add_blend,
    add_device,
    add_force,
    add_max_pixels,
    add_network,
    add_precision,
    positive,
    require_network,
    share,
    white_level,
)
from lmlt_arch.common.errors import UserError
from lmlt_arch.engine import AUTO
from lmlt_arch.images.formats import DEFAULT_QUALITY, FORMATS, MAX_PIXELS, format_of
from lmlt_arch.upscaling.console import Console
from lmlt_arch.upscaling.options import UpscaleOptions
from lmlt_arch.upscaling.targets import SAME_FORMAT, Naming, plan_outputs
from lmlt_arch.videos.formats import CODECS, DEINTERLACING, VIDEO_QUALITY, is_video
from lmlt_arch.weights.names import (
    DEFAULT_SCALE,
    DRAWING,
    MEASURED_DETAIL,
    MOVING_DETAIL,
    PHOTO,
    STILL_DETAIL,
)

if TYPE_CHECKING:
    from torch import nn

    from lmlt_arch.upscaling.photos import ModelFor


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="images, folders of them, or videos")
    add("-o", "--out", type=Path, required=True, help="a folder, or a file for one input")
    add("--outscale", type=_factor, metavar="F", help="of the result, like 1.5 (default: --scale)")
    add("--width", type=positive, metavar="N", help="of the result, which keeps its shape")
    add(
        "--height",
        type=positive,
        metavar="N",
        help="of the result. With --width too, it fits inside both",
    )
    add(
        "--format",
        type=str.lower,
        choices=[*FORMATS, SAME_FORMAT],
        help="of images. auto keeps each one's (default: png, or tif for a TIFF stack)",
    )
    add(
        "--quality",
        type=_quality,
        metavar="Q",
        help=f"1 to 100 (default: {DEFAULT_QUALITY} for images, {VIDEO_QUALITY} for video)",
    )
    add(
        "--suffix", type=_ending, default="", metavar="TEXT", help="added to each name, like _large"
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument(
        "--skip-existing", action="store_true", help="leave out inputs whose output is there"
    )
    add_force(existing)
    add("--strip", action="store_true", help="drop all metadata, and the subtitles of a video")
    add(
        "--drawing",
        action="store_true",
        help="take our weights for anime, cartoons, line art, scans and screenshots",
    )
    add_network(parser)
    add_blend(parser)
    add(
        "--scale",
        type=positive,
        metavar="S",
        help=f"without --weights, picks our weights: 2 or 4 (default: {DEFAULT_SCALE})",
    )
    add(
        "--detail",
        type=share,
        metavar="D",
        help=f"of our photo weights, from 0 (faithful) to 1 (sharp) (default: {STILL_DETAIL:g}, "
        f"or {MOVING_DETAIL:g} for video, or {MEASURED_DETAIL:g} for measured data)",
    )
    add("--ensemble", action="store_true", help="average eight flips and rotations")
    add(
        "--white-level",
        type=white_level,
        metavar="N",
        help="leave dim and 16-bit data uncorrected, and divide 16 bits by N for the network",
    )
    add_max_pixels(parser, MAX_PIXELS)
    add_device(parser)
    add_precision(parser, AUTO)
    _add_video_flags(parser)


def _add_video_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("video")
    add = group.add_argument
    coding = group.add_mutually_exclusive_group()
    coding.add_argument(
        "--codec",
        type=str.lower,
        choices=CODECS,
        help="default: h264, vp9 in .webm, or ffv1 for measured data in .mkv",
    )
    coding.add_argument("--encoder", metavar="NAME", help="any of FFmpeg's, such as hevc_nvenc")
    add(
        "--encoder-option",
        type=_key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of FFmpeg's options for the encoder, such as preset=slow. Repeat it for more",
    )
    add(
        "--deinterlace",
        type=str.lower,
        choices=DEINTERLACING,
        default=UpscaleOptions.deinterlace,
        help="auto decides by the content. fields doubles the frame rate, frames keeps it, "
        "telecine undoes 3:2 pulldown, and match pairs shifted fields",
    )
    add(
        "--start",
        type=_time,
        default=UpscaleOptions.start,
        metavar="TIME",
        help="of the part to upscale, like 90 or 1:02:30.5",
    )
    add("--duration", type=_duration, metavar="TIME", help="of that part (default: to the end)")


def _key_and_value(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not (key and value):
        raise ArgumentTypeError(f"{text} is not KEY=VALUE")
    return key.removesuffix(":v"), value  # as in the b:v of ffmpeg's command line


def _time(text: str) -> Fraction:
    if not re.fullmatch(r"(\d+(:[0-5]?\d){0,2})(\.\d*)?|\.\d+", text):
        raise ArgumentTypeError(f"{text} is not a time like 90, 1:30 or 1:02:30.5")
    seconds = Fraction(0)
    for part in text.split(":"):
        seconds = 60 * seconds + Fraction(part)
    return seconds


def _duration(text: str) -> Fraction:
    if not _time(text):
        raise ArgumentTypeError("it must be above zero")
    return _time(text)


def _factor(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a number above zero")
    return float(text)


def _quality(text: str) -> int:
    if positive(text) > 100:
        raise ArgumentTypeError(f"{text} is above 100")
    return int(text)


def _ending(text: str) -> str:
    if "/" in text or "\\" in text:
        raise ArgumentTypeError(f"{text} would name a folder")
    return text


def run(args: Namespace) -> int:
    if args.outscale and (args.width or args.height):
        args.usage_error("give --outscale, or else --width and --height")
    is_named = bool(args.weights or args.opt or args.force_yml) or args.blend is not None
    if args.drawing and (is_named or args.detail is not None):
        args.usage_error(
            "--drawing picks the weights. Leave out --weights, -opt, --blend and --detail"
        )
    if is_named:
        require_network(args)
    elif args.scale not in (None, *PHOTO):
        raise UserError(
            f"Our weights upscale by 2 or 4. Use --outscale {args.scale}, or give --weights."
        )
    naming = Naming(args.format, args.suffix)
    plan = plan_outputs(args.inputs, args.out, naming, args.skip_existing, args.force)
    _check_flags_apply(args, list(plan.targets.values()))
    with closing(Console()) as console:
        for note in plan.notes:
            console.note(note)
        for refusal in plan.refusals:
            console.failed(refusal)
        if plan.targets:
            from lmlt_arch.upscaling.files import upscale_files

            options = UpscaleOptions(
                **{each.name: getattr(args, each.name) for each in fields(UpscaleOptions)}
            )
            upscale_files(plan.targets, options, _models(args, console), console)
    total = len(plan.targets) + len(plan.refusals) + plan.skipped
    videos = [is_video(source) for source in args.inputs]
    if all(videos):
        kind = "videos"
    elif any(videos):
        kind = "files"
    else:
        kind = "images"
    skipped = f" Skipped {plan.skipped:,} that had an output." if plan.skipped else ""
    console.say(f"Wrote {console.written:,} of {total:,} {kind} to {args.out}.{skipped}")
    return 1 if console.failures else 0


def _check_flags_apply(args: Namespace, targets: list[Path]) -> None:
    has_video = any(map(is_video, targets))
    for name in ("codec", "encoder", "encoder_option", "deinterlace", "start", "duration"):
        is_given = getattr(args, name) not in (getattr(UpscaleOptions, name), [])
        if targets and is_given and not has_video:
            advice = " For images, use --format." if name in ("codec", "encoder") else ""
            raise UserError(f"--{name.replace('_', '-')} is for videos.{advice}")
    lossy = has_video or any(each and each.lossy for each in map(format_of, targets))
    if targets and args.quality and not lossy and args.format != SAME_FORMAT:
        raise UserError("--quality is for JPEG, WebP, AVIF and video. Add --format jpg, say.")


def _models(args: Namespace, console: Console) -> "ModelFor":
    """Returns a function that loads networks. A bad file or device is refused here, up front."""
    from lmlt_arch.engine.devices import pick_device

    pick_device(args.device)
    load = cache(partial(_load, args, console))

    if args.weights or args.opt:
        model = load(args.weights, args.detail)
        return lambda *_: model

    def model_for(factor: float | None, usual_detail: float) -> "nn.Module":
        enough = min((scale for scale in PHOTO if factor and scale >= factor), default=None)
        scale = args.scale or enough or DEFAULT_SCALE
        if args.drawing:
            return load(DRAWING[scale], None)
        return load(PHOTO[scale], usual_detail if args.detail is None else args.detail)

    return model_for


def _load(args: Namespace, console: Console, weights: str, detail: float | None) -> "nn.Module":
    from lmlt_arch.engine.fast_path import accelerate
    from lmlt_arch.engine.placing import placed
    from lmlt_arch.upscaling.pixels import image_channels
    from lmlt_arch.weights.blending import load_or_blend

    loaded = load_or_blend(weights, detail, args.opt, args.force_yml, args.blend)
    scale = loaded.scale
    if args.scale not in (None, scale):
        raise UserError(f"--scale is {args.scale}, but {loaded.label} upscales by {scale}.")
    model = accelerate(placed(loaded.network, args.device), args.precision)
    apart = ", each channel on its own" if image_channels(model) == 1 else ""
    console.say(f"Weights: {loaded.label}.")
    path = model.describe(eight_bits=True)
    if path != model.describe():
        path += ", or in float32 for more than 8 bits"
    console.say(f"Upscaling by {scale} with {path}{apart}.")
    return model
