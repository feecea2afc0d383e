import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch

from models.kernels import build
from models.runtime.native import kernels
from tests.support.drawn_steps import check

HAS = torch.cpu.get_capabilities().get
OTHER_BUILDS = {
    "AVX2": (build.AVX2, HAS("avx2")),
    "AVX-512 without VNNI": (build.AVX512, HAS("avx512_bw")),
    "plain C": (("-DPLAIN",), platform.machine() == "x86_64"),
}


@pytest.mark.parametrize("is_integer", [False, True], ids=["float", "int8"])
def test_drawn_steps_give_what_pytorch_gives(is_integer):
    for seed in range(120):
        check(seed, kernels(), is_integer)


@pytest.mark.drill
@pytest.mark.parametrize("name", OTHER_BUILDS)
def test_other_instruction_sets_give_the_same(name):
    flags, can_run = OTHER_BUILDS[name]
    if not can_run:
        pytest.skip(f"this processor cannot run {name}")
    for seed in range(200, 320):
        check(seed, kernels(flags), is_integer=seed % 2)


@pytest.mark.drill
@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs GCC's AddressSanitizer")
def test_nothing_is_touched_out_of_bounds():
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    flags = [*build.processor_flags(), "-fsanitize=address", "-O1"]
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.drawn_steps", "300", *flags],
        env=os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "CC": "gcc"},
        capture_output=True,
        text=True,
    )
    assert process.stdout == "checked 300\n", process.stderr[-3000:]


@pytest.mark.drill
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="no compiler for ARM")
def test_the_source_builds_for_neon(tmp_path):
    built = build.compiled("sparse", ["-march=armv8.2-a+i8mm"], "aarch64-linux-gnu-gcc")
    (tmp_path / "neon.so").write_bytes(built)
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", "neon.so"], text=True)
    assert "fmla\tv" in code and "usdot\tv" in code
