import os
import signal
import subprocess
import sys

import pytest
from PIL import Image

SCRIPT = """
import multiprocessing, os, signal, torch
from pathlib import Path
from utilities.data.catalog import DATASETS
from utilities.data.image_files import EncodedImages
from utilities.data.splits import StreamedSplit

images = EncodedImages.of([(Path("x.png"), 0, -1)] * 20)
split = StreamedSplit(images, torch.zeros(20), DATASETS["folder"], torch.device("cpu"), 1)
batches = split.evaluation_batches(1)
next(batches)
(worker,) = multiprocessing.active_children()
os.kill(worker.pid, signal.SIGTERM)  # as Slurm does: the worker has to go on
print(len([next(batches) for _ in range(10)]))
raise MemoryError("in the middle of a pass")
"""


@pytest.mark.drill
def test_an_uncaught_error_ends_the_process_and_its_workers():
    Image.new("RGB", (8, 8)).save("x.png")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], process_group=0, **pipes) as process:
        try:
            out, err = process.communicate(timeout=90)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert (process.returncode, out) == (1, "10\n")
    assert err.endswith("MemoryError: in the middle of a pass\n")
