"""The log file, TensorBoard and wandb. A write that fails there fails the run, once."""

import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from basicsr.utils import get_root_logger
from basicsr.utils.logger import initialized_logger

from lmlt_arch.common.errors import UserError, first_line
from lmlt_arch.config.option_file import Options

_LOGGER = logging.getLogger("basicsr")


def forget_logger() -> None:
    """Upstream opens a log file only if nothing in the process has logged before."""
    initialized_logger.pop("basicsr", None)
    for handler in list(_LOGGER.handlers):
        _LOGGER.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def silenced() -> Iterator[None]:
    before, _LOGGER.disabled = _LOGGER.disabled, True
    try:
        yield
    finally:
        _LOGGER.disabled = before


def open_log(**settings: Any) -> logging.Logger:
    logger = get_root_logger(**settings)
    for handler in _files():
        handler.handleError = _raising(handler)  # type: ignore[method-assign]
    return logger


def _files() -> list[logging.FileHandler]:
    return [handler for handler in _LOGGER.handlers if isinstance(handler, logging.FileHandler)]


def _raising(handler: logging.FileHandler) -> Any:
    def handle_error(record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if not isinstance(error, OSError):
            return logging.FileHandler.handleError(handler, record)
        _LOGGER.removeHandler(handler)
        with suppress(OSError):
            handler.close()
        raise UserError(f"Cannot write {handler.baseFilename}: {error.strerror}.") from None

    return handle_error


def note_in_file(message: str) -> None:
    """For what the command itself prints."""
    record = logging.makeLogRecord({"msg": message, "levelname": "ERROR", "levelno": logging.ERROR})
    for handler in _files():
        with suppress(UserError):
            handler.handle(record)


@contextmanager
def quiet_helper_threads() -> Iterator[None]:
    """TensorBoard's writer and the loader's pinning hand their errors on to the main thread."""
    usual = threading.excepthook

    def hook(failure: Any) -> None:
        name = f"{type(failure.thread).__name__} {getattr(failure.thread, 'name', '')}"
        helper = "_AsyncWriterThread" in name or "_pin_memory_loop" in name
        if not (helper and isinstance(failure.exc_value, OSError | EOFError)):
            usual(failure)

    with patch.object(threading, "excepthook", hook):
        yield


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
def wandb_run(opt: Options) -> Iterator[Any]:
    """It mirrors the TensorBoard writers that are made after it."""
    wandb = importlib.import_module("wandb")

    settings = opt["logger"]["wandb"]
    try:
        run = wandb.init(
            id=settings["resume_id"],
            resume="allow" if settings["resume_id"] else None,
            name=opt["name"],
            config=opt,
            project=settings["project"],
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
