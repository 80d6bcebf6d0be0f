"""The log file, TensorBoard and wandb. If a write to one of them fails, so does the run."""

import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from basicsr.utils import MessageLogger, get_root_logger

from lmlt_arch.common.errors import UserError, first_line, user_traceback
from lmlt_arch.config.schema import Options

_LOGGER = logging.getLogger("basicsr")


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if not isinstance(error, OSError):
            return super().handleError(record)
        _remove_handler(self)
        raise UserError(f"Cannot write {self.baseFilename}: {error.strerror}.") from None


def _remove_handler(handler: logging.Handler) -> None:
    _LOGGER.removeHandler(handler)
    with suppress(OSError):
        handler.close()


def open_log(log_file: str, is_first_rank: bool) -> logging.Logger:
    """Sets up BasicSR's logger, which may have been used before, for a run."""
    logger = get_root_logger()
    logger.setLevel(logging.INFO if is_first_rank else logging.ERROR)
    for handler in list(logger.handlers):
        _remove_handler(handler)
    files: list[logging.Handler] = [_LogFile(log_file, "w")] if is_first_rank else []
    for handler in [logging.StreamHandler(), *files]:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s: %(message)s"))
        logger.addHandler(handler)
    return logger


@contextmanager
def closing_the_log_file() -> Iterator[None]:
    """A file that stays open would get the host program's later lines, and Windows locks it."""
    try:
        yield
    finally:
        for handler in _log_files():
            _remove_handler(handler)


def _log_files() -> list[_LogFile]:
    return [handler for handler in _LOGGER.handlers if isinstance(handler, _LogFile)]


def write_to_log_file(message: str) -> None:
    """Records an error that the command itself prints."""
    record = logging.makeLogRecord({"msg": message, "levelname": "ERROR", "levelno": logging.ERROR})
    for handler in _log_files():
        with suppress(UserError):
            handler.handle(record)


@contextmanager
def silenced() -> Iterator[None]:
    before = _LOGGER.disabled
    _LOGGER.disabled = True
    try:
        yield
    finally:
        _LOGGER.disabled = before


def quiet_helper_threads(cleanup: ExitStack) -> None:
    """Hides I/O errors in TensorBoard's and the loader's threads. The main one reports them."""
    usual = threading.excepthook

    def hook(failure: Any) -> None:
        error = failure.exc_value
        if user_traceback(error) or not isinstance(error, OSError | EOFError):
            usual(failure)

    threading.excepthook = hook
    cleanup.callback(setattr, threading, "excepthook", usual)


class IterationLogger(MessageLogger):
    """Writes BasicSR's log line, and gives TensorBoard the losses and the learning rate."""

    def __call__(self, values: dict[str, Any]) -> None:
        iteration = values["iter"]
        lr = values["lrs"][0]
        self.use_tb_logger = False
        super().__call__(values)  # it takes everything but the losses out of `values`
        if self.tb_logger:
            for name, value in (values | {"lr": lr}).items():
                tag = f"losses/{name}" if name.startswith("l_") else name
                self.tb_logger.add_scalar(tag, value, iteration)


@contextmanager
def tensorboard(folder: Path, purge_step: int | None) -> Iterator[Any]:
    from torch.utils.tensorboard import SummaryWriter  # slow to import

    writer = SummaryWriter(str(folder), purge_step=purge_step)
    try:
        yield writer
    finally:
        with suppress(OSError):  # the pipeline closes it too, unless the run has failed
            writer.close()


@contextmanager
def wandb_run(options: Options, config: dict[str, Any]) -> Iterator[Any]:
    """Starts a wandb run, which mirrors the TensorBoard writers that are made after it."""
    wandb = importlib.import_module("wandb")
    settings = options.logger.wandb
    try:
        run = wandb.init(
            id=settings.resume_id,
            resume="allow" if settings.resume_id else None,
            name=options.name,
            config=config,
            project=settings.project,
            entity=settings.entity,
            sync_tensorboard=True,
        )
    except wandb.Error as error:
        raise UserError(f"logger.wandb: {first_line(error)}") from None
    status = 1
    try:
        yield run
        status = 0
    finally:
        run.finish(status)
        wandb.tensorboard.unpatch()
