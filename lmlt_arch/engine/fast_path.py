"""The fast path. It runs the first back end that suits a network, or else its own forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError, root_cause, suggestion
from lmlt_arch.common.memory import is_out_of_gpu_or_host_memory
from lmlt_arch.engine import AUTO, LOG, PRECISION_NAMES
from lmlt_arch.engine.backend import MAX_GPU_PIXELS, Backend, in_precision
from lmlt_arch.engine.canvas import NotFinite
from lmlt_arch.engine.cpu.inference import FusedKernel
from lmlt_arch.engine.devices import arithmetic, is_finite
from lmlt_arch.engine.edits import Snapshot, code_edit
from lmlt_arch.engine.forward_override import ForwardOverride
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.engine.gpu.inference import TritonKernels, is_demanded
from lmlt_arch.engine.half_precision import is_float16_faster
from lmlt_arch.engine.observers import (
    MISSING_NAME,
    is_hooked,
    needs_gradients,
    operators_are_observed,
)
from lmlt_arch.engine.probe import disagreement
from lmlt_arch.engine.pytorch_backends import Strips, WholeImage
from lmlt_arch.engine.structure import Modified, Unmodified, examine

BACKENDS: tuple[type[Backend], ...] = (TritonKernels, FusedKernel, Strips, WholeImage)
MIN_PIXELS = 1 << 12  # at once. With so few, every strip is as thin as it can be

Result = TypeVar("Result")
Choice = tuple[type[Backend], str, torch.device]  # a back end, a precision and a device


@dataclass
class _Examined:
    """What is known of a network, which holds for as long as the snapshot is current."""

    found: Unmodified
    snapshot: Snapshot
    code_edit: str | None
    backends: dict[Choice, Backend] = field(default_factory=dict)
    max_pixels: int = MAX_GPU_PIXELS  # that the back ends work on at once

    def limit_to(self, max_pixels: int) -> None:
        """Has the back ends built again with this limit. That also frees their CUDA graphs."""
        self.max_pixels = max_pixels
        self.backends.clear()


class FastPath(ForwardOverride):
    """Takes the place of a network's `forward`, and computes what that would."""

    def __init__(self, network: nn.Module, precision: str) -> None:
        super().__init__(network)
        choices = (AUTO, *PRECISION_NAMES)
        if precision not in choices:
            raise UserError(f"There is no precision {precision}. {suggestion(precision, choices)}")
        if isinstance(self.replaced, FastPath):
            self.replaced = self.replaced.replaced
        self.precision = precision
        self.called = False
        self.checks_results = True  # of float16, for NaN. That waits for the GPU
        self.examined: _Examined | None = None
        self.faults: dict[Choice, str | None] = {}  # None: the back end has passed its check

    def __call__(self, x: Tensor, *more: Any, **settings: Any) -> Any:
        if self.network.training or not _is_unobserved(x):
            return self.own_forward(x, *more, **settings)
        found = self._found()
        weights = found.weights if isinstance(found, Unmodified) else self.network.parameters()
        if needs_gradients(x, weights):
            return self.own_forward(x, *more, **settings)
        if not (more or settings):
            output = self._attempt(found, x, False, partial(self._output, x))
            if output is not None:
                return output
        with arithmetic(x.device, "float32"):
            return self.own_forward(x, *more, **settings)

    def _output(self, x: Tensor, backend: Backend) -> Tensor:
        output = backend.run(x)
        if backend.uses_float16 and self.checks_results and not is_finite(output) and is_finite(x):
            raise NotFinite
        return output

    def with_backend(
        self, images: Tensor, eight_bits: bool, work: Callable[[Backend], Result]
    ) -> Result | None:
        """Calls `work` with the back end for these images. None means that there is none."""
        if not _is_unobserved(images):
            return None
        return self._attempt(self._found(), images, eight_bits, work)

    def _attempt(
        self,
        found: Unmodified | Modified,
        images: Tensor,
        eight_bits: bool,
        work: Callable[[Backend], Result],
    ) -> Result | None:
        """Repeats the work on half as many pixels at once, for as long as memory runs out."""
        if isinstance(found, Modified):
            return None
        examined = cast(_Examined, self.examined)
        usual = examined.max_pixels
        while True:
            try:
                result = self._until_finite(found, images, eight_bits, work)
                break
            except Exception as error:
                if not is_out_of_gpu_or_host_memory(error):
                    raise
                fewer = min(examined.max_pixels, found.padded_pixels(images)) // 2
                if fewer < MIN_PIXELS:
                    examined.limit_to(usual)  # one image that cannot fit should not slow the rest
                    raise
                examined.limit_to(fewer)
        if examined.max_pixels < usual:
            LOG.warning(
                f"{found.device} ran out of memory, so inference goes on in smaller strips, "
                f"of at most {examined.max_pixels:,} pixels."
            )
        return result

    def _until_finite(
        self,
        found: Unmodified,
        images: Tensor,
        eight_bits: bool,
        work: Callable[[Backend], Result],
    ) -> Result | None:
        """Repeats the work with the next choice, if float16 may have caused its `NotFinite`."""
        while backend := self._choose(found, images, eight_bits):
            try:
                return work(backend)
            except NotFinite:
                if not backend.uses_float16:
                    raise
            choice = (type(backend), backend.wanted, found.device)
            self.faults[choice] = "its result was not finite"
            self._warn_of(choice)
        return None

    def describe(self, eight_bits: bool = False) -> str:
        """Says which path inference takes now, for the log."""
        found = self._found()
        backend = self._choose(found, None, eight_bits)
        if backend:
            return backend.describe()
        reason = found.reason if isinstance(found, Modified) else "no back end agrees with it"
        wanted = "float32" if self.precision == AUTO else self.precision
        return f"its own forward, {in_precision(wanted, 'float32')}, since {reason}"

    def _found(self) -> Unmodified | Modified:
        self._forget_if_changed()
        if self.examined:
            return self.examined.found
        found = self._examine()
        if isinstance(found, Unmodified):
            snapshot = Snapshot(self.network, found.weights)
            self.examined = _Examined(found, snapshot, code_edit(found.family, self.network))
        return found

    def _forget_if_changed(self) -> None:
        if self.examined and not self.examined.snapshot.is_current():
            self.examined = None
            self.faults = {}

    def _examine(self) -> Unmodified | Modified:
        found = examine(self.network, self.attributes().keys())
        if isinstance(found, Modified):
            return found
        if MISSING_NAME:
            return Modified(f"this version of torch has no {MISSING_NAME}")
        if self.replaced is not None:
            return Modified("its forward was replaced")
        for path, module in self.network.named_modules():
            if is_hooked(module):
                return Modified(f"{path or 'it'} has a hook")
            if module.training:
                return Modified(f"{path or 'it'} is in training mode")
        return found

    def _choose(
        self, found: Unmodified | Modified, images: Tensor | None, eight_bits: bool
    ) -> Backend | None:
        """Picks the back end. Without images, it picks for a typical call and compiles nothing."""
        if isinstance(found, Modified):
            return None
        precision = self.precision
        if precision == AUTO:
            is_half = eight_bits and found.device.type == "cuda" and is_float16_faster(found.device)
            precision = "float16" if is_half else "float32"
        first_call = not self.called
        if images is not None:
            _check_images(images, found)
            self.called = True
        max_pixels = cast(_Examined, self.examined).max_pixels
        for kind in BACKENDS:
            if kind.covers(found) and kind.takes(found, images, first_call, max_pixels):
                check = images is not None or not kind.compiles
                backend = self._backend_or_its_float32(found, kind, precision, check)
                if backend:
                    return backend
        return None

    def _backend_or_its_float32(
        self, found: Unmodified, kind: type[Backend], precision: str, check: bool
    ) -> Backend | None:
        """Returns the back end in that precision, or else in float32, or None if both fail."""
        choices = dict.fromkeys((kind, each, found.device) for each in (precision, "float32"))
        backend = None
        newly_failed = None
        for choice in choices:
            if self.faults.get(choice) is None:
                backend = self._checked_backend(found, choice, check)
                if backend:
                    break
                newly_failed = choice
        if newly_failed:  # if float32 has failed as well, that says it all
            self._warn_of(newly_failed)
        if backend is None and kind is TritonKernels and is_demanded():
            fault = self.faults[kind, "float32", found.device]
            raise UserError(f"LMLT_ARCH_KERNEL=triton cannot run on {found.device}: {fault}")
        return backend

    def _checked_backend(self, found: Unmodified, choice: Choice, check: bool) -> Backend | None:
        """Builds a back end once, and checks it once. If it fails, `faults` says why."""
        kind, precision, _ = choice
        examined = cast(_Examined, self.examined)
        if kind.restates_code and examined.code_edit:
            self.faults[choice] = f"{examined.code_edit}, which it would not follow"
            return None
        try:
            if choice not in examined.backends:
                examined.backends[choice] = kind(found, precision, examined.max_pixels)
            if check and choice not in self.faults:
                self.faults[choice] = disagreement(examined.backends[choice], self.own_forward)
        except Exception as error:  # compilers and drivers fail in many ways
            if is_out_of_gpu_or_host_memory(error):
                raise
            self.faults[choice] = root_cause(error)
        return None if self.faults.get(choice) else examined.backends[choice]

    def _warn_of(self, choice: Choice) -> None:
        kind, precision, device = choice
        skipped = f"{kind.name} on {device}"
        if precision == "float32":
            LOG.warning(f"Not using {skipped}: {self.faults[choice]}")
        else:
            LOG.warning(f"Using float32, not {precision}, for {skipped}: {self.faults[choice]}")

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Puts someone else's network on the fast path for a while, and leaves it as it was."""
        names = vars(self.network)
        before = {name: names[name] for name in self.attributes() if name in names}
        self.install()
        try:
            yield
        finally:
            for name in self.attributes():
                del names[name]
            names.update(before)
            self.examined = None  # it refers back to this object, so it would not be freed at once

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"describe": self.describe, "_apply": self.apply}

    def apply(self, *arguments: Any, **settings: Any) -> nn.Module:
        """Handles `to()` and the like, so that a model which leaves a GPU frees its graphs."""
        network = type(self.network)._apply(self.network, *arguments, **settings)
        self._forget_if_changed()
        return network

    def for_replica(self, replica: nn.Module) -> ForwardOverride:
        """A replica lives for one call, so it shares the results of the checks."""
        self._found()
        override = cast(FastPath, super().for_replica(replica))
        override.faults = self.faults
        return override

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is known of the network, so that a copy examines its own."""
        return vars(self) | {"examined": None, "faults": {}, "called": False}


class FastModel(nn.Module):
    """For type checkers: what `accelerate` adds to a network. It has no instances."""

    scale: int

    def describe(self, eight_bits: bool = False) -> str:
        """Says which path inference takes now. `eight_bits` asks about `upscale` to 8 bits."""
        raise NotImplementedError


def accelerate(network: nn.Module, precision: str = "float32") -> FastModel:
    """Puts any network on the fast path, in place and in eval mode."""
    path = network.forward
    if not (isinstance(path, FastPath) and (path.network, path.precision) == (network, precision)):
        FastPath(network, precision).install()
    if not hasattr(network, "scale"):
        vars(network)["scale"] = geometry_of(network).scale
    return cast(FastModel, network.eval())


def _is_unobserved(x: Tensor) -> bool:
    if operators_are_observed() or type(x) not in (Tensor, nn.Parameter):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())  # the caller's own graph


def _check_images(x: Tensor, found: Unmodified) -> None:
    if x.ndim != 4 or x.shape[1] != found.channels or x.numel() == 0:
        raise UserError(
            f"Expected images of shape (N, {found.channels}, H, W), not {tuple(x.shape)}."
        )
    if (x.dtype, x.device) != (found.dtype, found.device):
        raise UserError(
            f"The images are {x.dtype} on {x.device}, "
            f"but the network is {found.dtype} on {found.device}."
        )
