import os
import random
import re
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from models.export.onnx_model import open_session
from models.kernels import build
from models.runtime.program import Activation, Arithmetic, Curve, Program, Step
from tests.support import ROOT
from tests.support.drawn_steps import as_tensor, check, drawn_program, graph_of, in_onnx_runtime
from utilities.errors import RunError

HAS = torch.cpu.get_capabilities().get
SANITIZED = [
    "-O1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover",
    "-fno-sanitize=alignment",
]


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("arithmetic", Arithmetic, ids=lambda kind: kind.name)
def test_drawn_programs_give_what_pytorch_gives(monkeypatch, arithmetic, n_threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    for seed in range(120) if n_threads == 1 else range(120, 135):
        check(seed, arithmetic)


def linear(weight, calibration):
    weight = np.array(weight, np.float32)[..., None, None]
    program = Program(
        [Step("x", "y", len(weight), weight=weight)], {"x": weight.shape[1]}, ["y"], 0
    )
    program.calibrate([calibration])
    return program


ALTERNATING = torch.tensor([[1.0, -1.0] * 20])
SATURATING = {
    "a large input": ([[1.0] * 40], torch.ones(1, 40), 100 * torch.ones(1, 40)),
    "a large sum of usual inputs": ([[1.0] * 40], ALTERNATING, torch.ones(1, 40)),
    "a large partial sum": ([[1.0] * 20 + [-1.0] * 20], ALTERNATING, torch.ones(1, 40)),
    "infinity": ([[1.0] * 40], torch.ones(1, 40), torch.ones(1, 40) / 0),
    "NaN": ([[1.0] * 40], torch.ones(1, 40), torch.zeros(1, 40) / 0),
}


@pytest.mark.parametrize("case", SATURATING)
def test_saturation_is_reported_and_the_call_is_repeated_in_float(case):
    weight, calibration, rows = SATURATING[case]
    program = linear(weight, calibration)
    assert program.arithmetic is Arithmetic.INT16
    has_saturated, (output,) = in_onnx_runtime(program, rows)
    assert has_saturated
    torch.testing.assert_close(
        output, rows @ torch.tensor(weight).T, rtol=1e-3, atol=1e-3, equal_nan=True
    )


def test_large_terms_that_cancel_in_the_calibration_do_not_saturate():
    weight, rows = [[1.0] * 200 + [-1.0] * 200], 1 + 0.01 * torch.randn(8, 400)
    has_saturated, (output,) = in_onnx_runtime(linear(weight, rows), rows)
    assert not has_saturated
    torch.testing.assert_close(output, rows @ torch.tensor(weight).T, rtol=0, atol=0.5)


@pytest.mark.parametrize("reach", [0.01, 1, 5, 1000])
def test_gelu_in_16_bits_is_within_a_few_levels(reach):
    weight, rows = np.ones((1, 1, 1, 1), np.float32), torch.linspace(-reach, reach, 999)[:, None]
    step = Step("x", "y", 1, weight=weight, activation=Activation(Curve.GELU))
    program = Program([step], {"x": 1}, ["y"], 0)
    program.calibrate([rows])
    has_saturated, (output,) = in_onnx_runtime(program, rows)
    assert not has_saturated
    torch.testing.assert_close(output, rows * torch.special.ndtr(rows), rtol=0, atol=reach / 4000)


@pytest.mark.parametrize("shape", [(2, 39), (), (2, 40, 1)])
def test_an_input_of_another_form_is_refused(shape):
    with pytest.raises(Exception, match="another number of axes or channels"):
        in_onnx_runtime(linear([[1.0] * 40], ALTERNATING), torch.zeros(shape))


def test_an_empty_batch_gives_an_empty_output():
    (output,) = in_onnx_runtime(linear([[1.0] * 40], ALTERNATING), torch.zeros(3, 0, 40))[1]
    assert output.shape == (3, 0, 1)


def with_new_checksum(content):
    return struct.pack("<I", zlib.adler32(content[4:])) + content[4:]


def test_a_damaged_later_or_rewired_node_is_refused():
    content = drawn_program(0, Arithmetic.INT16)[0].packed()
    n_outputs = len(drawn_program(0, Arithmetic.INT16)[0].outputs)
    flipped = [
        content[:n] + bytes([content[n] ^ 4]) + content[n + 1 :]
        for n in range(0, len(content), len(content) // 20)
    ]
    for damaged in (
        *flipped,
        content[:-1],
        with_new_checksum(content[:-2]),
        with_new_checksum(content + b"0"),
    ):
        with pytest.raises(RunError, match="is damaged"):
            open_session(graph_of(damaged, n_outputs))
    with pytest.raises(RunError, match="or a later one"):
        open_session(graph_of(with_new_checksum(content[:4] + b"\2" + content[5:]), n_outputs))
    with pytest.raises(RunError, match="other inputs or outputs"):
        open_session(graph_of(content, n_outputs + 1))


def built_driver(folder, compiler, flags):
    command = [compiler, *build.FLAGS, *flags]
    parts = build.sparse_objects(command, folder)
    subprocess.run(
        [*command, ROOT / "tests/support/sparse_driver.c", *parts, "-o", folder / "driver"],
        check=True,
    )
    return folder / "driver"


def request(content, images):
    return struct.pack("<5q", len(content), *images.shape) + content + images.numpy().tobytes()


def by_driver(command, instructions, limit=""):
    def run(program, tensor):
        images = tensor.view(*tensor.shape[:2], *(1, 1, *tensor.shape[2:])[-2:])
        environment = os.environ | {"ATEN_CPU_CAPABILITY": limit}
        done = subprocess.run(
            command, input=request(program.packed(), images), capture_output=True, env=environment
        )
        assert done.stderr.decode() == instructions
        at, outputs = 8, []
        while at < len(done.stdout):
            (count,) = struct.unpack_from("<q", done.stdout, at)
            outputs.append(torch.tensor(np.frombuffer(done.stdout, np.float32, count, at + 8)))
            at += 8 + 4 * count
        return any(done.stdout[:8]), outputs

    return run


@pytest.mark.drill
@pytest.mark.skipif(not HAS("avx2"), reason="it needs an x86 processor with AVX2")
def test_one_library_holds_every_instruction_set_and_they_give_the_same_16_bits(tmp_path):
    driver = [built_driver(tmp_path, "gcc", [])]
    runs = by_driver(driver, "avx2", "avx2"), by_driver(driver, "plain", "default")
    for seed in range(200, 260):
        for run in runs:
            check(seed, Arithmetic(seed % 3), run)
        program, images = drawn_program(seed, Arithmetic.INT16)
        if all(step.activation.curve == 0 for step in program.steps):  # Others pass through float.
            results = [
                run(program, as_tensor(program, images))[1] for run in (*runs, in_onnx_runtime)
            ]
            assert (
                len({torch.cat([t.flatten() for t in one]).numpy().tobytes() for one in results})
                == 1
            )


@pytest.mark.drill
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="it needs an emulator for ARM")
def test_neon_gives_the_same(tmp_path):
    driver = built_driver(tmp_path, "aarch64-linux-gnu-gcc", ["-O1", "-static"])
    for seed in range(300, 330):
        processor, instructions = [("max", "i8mm"), ("cortex-a72", "plain")][seed % 2]
        check(
            seed,
            Arithmetic(seed % 3),
            by_driver(["qemu-aarch64", "-cpu", processor, driver], instructions),
        )


def edited(draw, content):
    """Most edits hit the numbers at the start, or words that look like a size."""
    words = np.frombuffer(content[: len(content) // 4 * 4], np.int32).copy()
    sizes = np.flatnonzero((words >= -1) & (words < 1000) & (words != 0))
    for _ in range(draw.randint(1, 3)):
        place = draw.choice(
            [draw.randrange(len(words)), draw.choice(sizes), draw.choice(sizes[:60])]
        )
        near = int(words[place]) // 2, words[place] ^ 1, words[place] ^ 2
        words[place] = draw.choice(
            [*near, 0, -1, 4096, 65536, 2**24, 2**31 - 1, -(2**31), draw.getrandbits(31)]
        )
    content = words.tobytes() + content[4 * len(words) :]
    return with_new_checksum(
        content[: draw.randrange(len(content))] if draw.random() < 0.05 else content
    )


@pytest.mark.drill
@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs GCC's sanitizers")
def test_no_program_or_edit_of_one_touches_memory_out_of_bounds(tmp_path, monkeypatch):
    # The sanitizer does not see masked instructions, of which plain C has none.
    monkeypatch.setattr(build, "INSTRUCTION_SETS", {})
    same = [
        f"-Wl,--defsym={name}=plain"
        for name in ("avx2", "avx_vnni", "avx512", "avx512_vnni", "i8mm")
    ]
    driver, draw = (
        built_driver(tmp_path, "gcc", [*SANITIZED, "-DLANES=16", *same]),
        random.Random(0),
    )
    requests = []
    for seed in range(150):
        if seed < 60:
            check(seed, Arithmetic(seed % 3), by_driver([driver], "plain"))
        program, images = drawn_program(seed, Arithmetic(seed % 3))
        content = program.packed()
        requests += [
            request(edited(draw, content), images[:2, :, :5, :5].contiguous()) for _ in range(20)
        ]
    for in_float in ([], ["in float"]):
        done = subprocess.run([driver, *in_float], input=b"".join(requests), capture_output=True)
        assert done.stderr == b"plain", done.stderr[-3000:].decode()
        assert len(done.stdout) > 100 * len(
            requests
        )  # Many edits are valid programs, which then ran.


def test_the_declarations_agree_with_onnx_runtimes_header():
    if not (folder := os.environ.get("ONNXRUNTIME_INCLUDE_DIR")):
        pytest.skip("ONNXRUNTIME_INCLUDE_DIR does not name the folder of onnxruntime_c_api.h")
    ours = build.SOURCES / "sparse/onnx_runtime.h"
    operator, functions = re.search(
        r"struct Operator \{(.*?)\};.*?\{(.*?)\}", ours.read_text(), re.S
    ).groups()
    places = {("Operator", "OrtCustomOp"): operator, ("Functions", "OrtApi"): functions}
    claims = [
        f"offsetof({own}, {name}) == offsetof({theirs}, {name})"
        for (own, theirs), text in places.items()
        for name in re.findall(r"\*([A-Z]\w+)", text)
    ]
    assert len(claims) == 40
    numbers = {
        "FLOAT_TENSOR": "ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT",
        "BYTE_TENSOR": "ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8",
        "FAILURE": "ORT_FAIL",
        "INVALID_ARGUMENT": "ORT_INVALID_ARGUMENT",
        "REQUIRED": "INPUT_OUTPUT_REQUIRED",
        "VARIADIC": "INPUT_OUTPUT_VARIADIC",
        "DEFAULT_MEMORY": "OrtMemTypeDefault",
        "WARNING": "ORT_LOGGING_LEVEL_WARNING",
    }
    claims += [f"(int){own} == (int){theirs}" for own, theirs in numbers.items()]
    lines = ["#include <onnxruntime_c_api.h>", f'#include "{ours}"']
    Path("claims.c").write_text("\n".join(lines + [f'_Static_assert({c}, "{c}");' for c in claims]))
    done = subprocess.run(
        ["gcc", "-fsyntax-only", "-I", folder, "claims.c"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
