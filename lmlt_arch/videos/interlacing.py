"""Finds from a video's content whether it is interlaced or telecined. Its flags are often wrong."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile, groupby, islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmlt_arch.common.errors import UserError
from lmlt_arch.videos.colours import values_of
from lmlt_arch.videos.deinterlacing import CYCLE, Deinterlacing, format_of, in_planar_yuv, matched
from lmlt_arch.videos.filters import filtered
from lmlt_arch.videos.formats import AUTO, FIELDS, FRAMES, MATCH, OFF, TELECINE
from lmlt_arch.videos.reading import Video

NTSC = Fraction(30_000, 1001)
_SAMPLES = (16, 100)  # how many, and the frames of each
_SAMPLES_OF_UNMARKED_HD = (3, 50)  # which is slow to decode, and seldom interlaced
_FEWEST_FRAMES = 8  # of a sample that can show anything
_SOFT_FRAMES = 24  # in a row. Other rates on a clock of 60 Hz alternate too, but not for as long
_SD_ROWS = 576
_SMALLEST_SIDE = 16  # that the filters take
_COLUMNS = 320  # to which a sample is narrowed, for speed and against noise
_DECODED_SECONDS = 10  # a sample that is further away is reached by a seek
_SHARE = 1 / 4  # of a sample's frames, on which `idet` must agree

# What a sample holds.
_STILL = "still"
_PROGRESSIVE = "progressive"
_INTERLACED = "interlaced"
_TELECINED = "telecined"
_SHIFTED = "progressive with shifted fields"

_ACTIONS = {
    FIELDS: "each field becomes a frame",
    FRAMES: "each frame is deinterlaced",
    TELECINE: "the film's own frames are restored",
    MATCH: "fields are matched, and frames that stay combed are deinterlaced",
}

Indices = NDArray[np.int_]


@dataclass(frozen=True)
class _Finding:
    kind: str
    rate: float
    order: str | None = None


def plan_deinterlacing(video: Video, wanted: str) -> tuple[Deinterlacing, list[str]]:
    """Returns what to do, and notes that say what was found. `wanted` overrules the content."""
    findings = []
    kinds: Counter[str] = Counter()  # in frames
    is_marked = video.marked_interlaced
    is_too_small = min(video.properties.stored_size) < _SMALLEST_SIDE
    if is_too_small and wanted not in (AUTO, OFF):
        raise UserError(
            f"Cannot deinterlace {video.path}: a side is under {_SMALLEST_SIDE} pixels."
        )
    if wanted != OFF and not is_too_small:
        for frames in _samples(video):
            is_marked |= any(frame.interlaced_frame for frame in frames)
            findings.append(_examine(frames, is_marked))
            kinds[findings[-1].kind] += len(frames)
    del kinds[_STILL]
    method = _method_for(kinds) if wanted == AUTO else wanted
    orders = Counter(each.order for each in findings if each.order)
    plan = Deinterlacing(
        method=method,
        order=max(orders, key=orders.__getitem__, default="auto"),
        source_rate=_source_rate(video, method, findings),
        source_tick=video.tick,
        first_frame_time=video.first_frame_time,
        source_is_deep=video.properties.deep,
    )
    notes = _notes(plan, wanted, kinds, is_marked)
    if plan.source_is_deep and not plan.keeps_depth:
        notes.append("its frames are rounded to 8 bits for that. --deinterlace frames keeps them")
    return plan, notes


def _method_for(kinds: Counter[str]) -> str:
    # An edit within a sample breaks the cadence, and then only its shifted fields show.
    if kinds[_TELECINED] and kinds[_TELECINED] + kinds[_SHIFTED] >= 3 / 4 * kinds.total():
        return TELECINE
    if kinds[_INTERLACED] > kinds.total() / 3:
        return FIELDS
    return OFF if kinds[_PROGRESSIVE] == kinds.total() else MATCH


def _source_rate(video: Video, method: str, findings: list[_Finding]) -> Fraction:
    if method == TELECINE:
        return Fraction(30) if video.stream.guessed_rate == 30 else NTSC
    states_fields = findings and all(_is_near(2 * each.rate, video.rate) for each in findings)
    return video.rate / 2 if states_fields and method != OFF else video.rate


def _notes(plan: Deinterlacing, wanted: str, kinds: Counter[str], is_marked: bool) -> list[str]:
    overruling = "--deinterlace overrules that"
    if plan.method == OFF:
        found = "it is marked as interlaced, but shows no combing, so it is taken as progressive"
        return [f"{found}. {overruling}"] if is_marked and wanted == AUTO else []
    action = f"{_ACTIONS[plan.method]}, at {float(plan.rate):.5g} frames a second"
    if wanted != AUTO:
        return [action]
    shares = [f"{count / kinds.total():.0%} {kind}" for kind, count in kinds.most_common()]
    found = " and ".join(shares).removeprefix("100% ")
    order = {"tff": ", top field first", "bff": ", bottom field first"}.get(plan.order, "")
    return [f"it is {found}{order}, so {action}. {overruling}"]


def _samples(video: Video) -> Iterator[list[Any]]:
    """Yields runs of narrowed frames from all over the video, or all of a short one."""
    is_suspect = video.marked_interlaced or video.properties.stored_size[1] <= _SD_ROWS
    count, length = _SAMPLES if is_suspect else _SAMPLES_OF_UNMARKED_HD
    frames = video.frames()
    reached = float(video.start)
    fewest = _FEWEST_FRAMES
    for index in range(count):
        middle = float(video.start) + video.seconds * (index + 0.5) / count
        start = middle - length / 2 / video.rate
        if start - reached > _DECODED_SECONDS:
            frames = video.frames_near(start)
            start = reached
        wanted = islice(_from(start, frames), length)
        for _, run in groupby(map(in_planar_yuv, wanted), format_of):
            sample = list(filtered(run, f"scale=min(iw,{_COLUMNS}):ih:flags=area"))
            reached = sample[-1].time
            if len(sample) >= fewest:
                fewest = length // 2  # a shorter rest would only be misjudged
                yield sample


def _from(start: float, frames: Iterator[Any]) -> Iterator[Any]:
    return dropwhile(lambda frame: frame.time < start, frames)


def _examine(frames: list[Any], is_marked: bool) -> _Finding:
    steps = np.diff([frame.time for frame in frames])
    rate = 1 / steps.mean()
    if _is_soft_telecine(steps):
        return _Finding(_TELECINED, rate)
    for index, frame in enumerate(frames):
        frame.pts = index
    order = _order_of_cadence(frames) if _is_near(rate, NTSC) else None
    if order:
        return _Finding(_TELECINED, rate, order)
    # At its usual threshold, `idet` takes some sharp progressive frames for interlaced.
    idet = "idet" if is_marked else "idet=intl_thres=1.1"
    combed = {each: len(_frames_where(frames, "single", each, idet)) for each in ("tff", "bff")}
    order = max(combed, key=combed.__getitem__)
    if combed[order] >= _SHARE * len(frames) and not _moves_in_row_pairs(frames):
        unmatched = len(_frames_where(list(matched(frames, order)), "single", order, idet))
        if unmatched <= _SHARE * combed[order]:
            return _Finding(_SHIFTED, rate, order)
        if is_marked or _shows_combs(frames, order):  # `idet` also errs on text that scrolls
            return _Finding(_INTERLACED, rate, order)
    moves = len(_frames_where(frames, "single", "progressive", idet)) >= _SHARE * len(frames)
    return _Finding(_PROGRESSIVE if moves else _STILL, rate)


def _frames_where(frames: list[Any], key: str, value: str, idet: str) -> Indices:
    """Returns the indices of the frames on which `idet` gives this verdict."""
    select = f"metadata=mode=select:key=lavfi.idet.{key}.current_frame:value={value}"
    return np.array([frame.pts for frame in filtered(frames, idet, select)], int)


def _is_near(rate: float, other: Fraction) -> bool:
    return abs(rate / other - 1) < 0.05


def _is_soft_telecine(steps: NDArray[np.float64]) -> bool:
    """Whether whole frames of film are shown for two fields and for three in turn, as on a DVD."""
    fields = steps * float(2 * NTSC)
    pairs = np.sort([fields[:-1], fields[1:]], axis=0)
    alternates = (np.abs(pairs - [[2], [3]]) < 0.1).all(axis=0)
    longest = max((len(list(run)) for is_run, run in groupby(alternates) if is_run), default=0)
    return longest >= min(_SOFT_FRAMES, len(alternates))


def _order_of_cadence(frames: list[Any]) -> str | None:
    """Returns the order of the fields if they repeat as in 3:2 pulldown, and otherwise None."""
    half = len(frames) // 2
    parts = [(0, len(frames)), (0, half), (half, len(frames))]  # an edit may move the cycle
    for threshold in (1.3, 2):  # the first for noisy tapes, and the second for little motion
        idet = f"idet=rep_thres={threshold}"
        repeats = [_frames_where(frames, "repeated", field, idet) for field in ("top", "bottom")]
        for (start, end), phase in product(parts, range(CYCLE)):
            top, bottom = (each[(start <= each) & (each < end)] - phase for each in repeats)
            if _fits_cadence(top, bottom):
                return "tff"
            if _fits_cadence(bottom, top):
                return "bff"
    return None


def _fits_cadence(first: Indices, second: Indices) -> bool:
    """Takes the frames in which the first field repeats, and those in which the second does.

    In a cycle, those are frames 0 and 2. If the film holds a drawing, frame 1 may be either.
    """
    repeats = len(first) + len(second)
    fitting = np.isin(first % CYCLE, (0, 1)).sum() + np.isin(second % CYCLE, (1, 2)).sum()
    return repeats >= 12 and min(len(first), len(second)) >= 4 and fitting >= 0.85 * repeats


def _shows_combs(frames: list[Any], order: str) -> bool:
    """Whether some of the frames have edges that look combed, however their fields are paired."""
    best = filtered(frames, f"fieldmatch=order={order}:combmatch=full:combpel=40")
    return sum(frame.interlaced_frame for frame in best) >= len(frames) / 10


def _moves_in_row_pairs(frames: list[Any]) -> bool:
    """Whether what moves keeps to pairs of rows, as some graphics do. That misleads `idet`."""
    ratios = []
    for frame in filtered(frames, "format=gray", "tblend=all_mode=grainextract"):
        change = values_of(frame.planes[0], deep=False).astype(np.int16)
        edges = np.abs(np.diff(change, axis=0)).sum(axis=1) + 1
        ratios.append(edges[1::2].mean() / edges[::2].mean())
    return bool(np.median(ratios) > 1.8)
