"""Leaving the caller's process as a call found it."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from PIL import Image

from models.loading.user_code import forgetting_data
from runners.resolve import plugins
from utilities.names import naming_keywords
from utilities.seeding import all_forked
from utilities.terminal.output import hide_notices, show_notices

logger = logging.getLogger("prunelab")

_ONE_CALL_AT_A_TIME = threading.RLock()  # the generators and flags are the whole process's

# What a run sets: each owner with its attribute.
ATTRIBUTES = (
    (torch.utils.deterministic, "fill_uninitialized_memory"),
    (torch.backends.cudnn, "deterministic"),
    (torch.backends.cudnn, "benchmark"),
    (Image, "MAX_IMAGE_PIXELS"),
    (logger, "handlers"),
    (logger, "propagate"),
)


@contextmanager
def borrowed_process(verbose: bool) -> Iterator[None]:
    """Inside the block, prunelab may seed generators and set threads, flags and its logger.

    With `verbose`, notices and progress are printed, unless the caller has given prunelab's logger
    a handler. Otherwise they go only to the handlers that the caller has set up in `logging`.
    """
    with _ONE_CALL_AT_A_TIME, ExitStack() as restoring:
        for owner, name in ATTRIBUTES:
            restoring.callback(setattr, owner, name, getattr(owner, name))
        restoring.callback(logger.setLevel, logger.level)
        restoring.callback(torch.set_num_threads, torch.get_num_threads())
        restoring.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        if torch.cuda.is_available():
            restoring.enter_context(_cuda_restored())
        restoring.enter_context(_precision_in_old_terms())
        restoring.enter_context(all_forked())
        restoring.enter_context(plugins.temporary())
        restoring.enter_context(warnings.catch_warnings())
        # The caller may be inside `no_grad` or `inference_mode`.
        restoring.enter_context(torch.inference_mode(False))
        restoring.enter_context(torch.enable_grad())
        restoring.enter_context(forgetting_data())
        restoring.enter_context(naming_keywords())
        if not verbose:
            hide_notices()
        elif not logger.handlers:
            show_notices()
        yield


@contextmanager
def _cuda_restored() -> Iterator[None]:
    workspace = "CUBLAS_WORKSPACE_CONFIG"
    with ExitStack() as restoring:
        if workspace not in os.environ:
            restoring.callback(os.environ.pop, workspace, None)
        if torch.cuda.is_initialized():
            restoring.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield


@contextmanager
def _precision_in_old_terms() -> Iterator[None]:
    """Set TF32 through PyTorch's old interface for the block, and restore the new one after it.

    The old one raises once the new one has been used, as by Hugging Face's `TrainingArguments`, and
    PyTorch's own exporter still reads the old one.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    parents = (backends, cudnn)
    owners = (*parents, backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul)
    effective, own = [owner.fp32_precision for owner in owners], []
    for owner in owners:  # an owner shows its own value only while its parents have none
        own.append(owner.fp32_precision)
        if owner in parents:
            owner.fp32_precision = "none"
    products, convolutions = "highest", True
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = cudnn.allow_tf32

    def set_old_values() -> None:
        torch.set_float32_matmul_precision(products)
        cudnn.allow_tf32 = convolutions

    set_old_values()
    try:
        yield
    finally:
        set_old_values()
        for owner, value, wanted in zip(owners, own, effective, strict=True):
            owner.fp32_precision = value
            if owner.fp32_precision != wanted:
                owner.fp32_precision = wanted
