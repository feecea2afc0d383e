import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import prunelab
from models.export.onnx_model import open_session
from tests.support import ROOT
from tests.support.sparse_models import assert_agrees, on_kernels, places, resnet, sparse

SERVER = """
import resource, sys
import numpy as np, onnxruntime

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[1] + "/libprunelab.so")
options.enable_mem_pattern = False
session = onnxruntime.InferenceSession(sys.argv[1] + "/a.sparse.onnx", options)

def answer(*shape):
    return session.run(None, {session.get_inputs()[0].name: np.ones(shape, np.float32)})[0]

np.save("answer", answer(2, 3, 20, 12))
for _ in range(3):
    answer(3, 3, 40, 40)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for n in range(1000):
    answer(1 + n % 3, 3, 1 + n // 25, 1 + n % 25)
print("torch" in sys.modules, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2000)
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, folder, images = resnet(), tmp_path_factory.mktemp("sparse"), torch.randn(32, 3, 16, 16)
    fast = on_kernels(model, images[:1], calibration=images)
    assert set(places(fast).values()) == {"int16 kernel"}
    fast.export(folder / "a.sparse.onnx")
    return model, folder


def test_the_file_loads_for_any_size_and_says_how_sparse_it_is(exported):
    model, folder = exported
    loaded = prunelab.load(folder / "a.sparse.onnx")
    for shape in [(1, 3, 16, 16), (9, 3, 11, 30)]:
        assert_agrees(loaded, model, torch.randn(shape), tolerance=5e-3)
    weights = torch.cat([p.flatten() for p in model.parameters() if p.dim() > 1])
    assert loaded.weight_counts()["n_zero_weights"] == (weights == 0).sum()
    assert (folder / "a.sparse.onnx").stat().st_size < 1.1 * len(weights)


@pytest.mark.drill
@pytest.mark.parametrize("limit", ["", "avx2", "default"])
def test_onnx_runtime_alone_runs_it_in_a_thousand_shapes_without_growing(exported, limit):
    model, folder = exported
    environment = {"PATH": "", "ATEN_CPU_CAPABILITY": limit, "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", SERVER, folder]
    assert subprocess.check_output(command, env=environment, text=True) == "False True\n"
    expected = model(torch.ones(2, 3, 20, 12)).detach().numpy()
    assert abs(np.load("answer.npy") - expected).max() < 5e-3 * abs(expected).max()


def test_a_damaged_file_is_refused_and_a_strangers_library_is_never_loaded(exported):
    content = (exported[1] / "a.sparse.onnx").read_bytes()
    Path("libprunelab.so").write_text("not ours")
    Path("whole.sparse.onnx").write_bytes(content)
    assert prunelab.load("whole.sparse.onnx")(torch.ones(1, 3, 8, 8)).shape == (1, 10)
    middle = len(content) // 2
    Path("b.sparse.onnx").write_bytes(
        content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    )
    with pytest.raises(prunelab.InputError, match="damaged"):
        prunelab.load("b.sparse.onnx")


def test_the_example_in_c_runs_it(exported):
    if not (headers := os.environ.get("ONNXRUNTIME_INCLUDE_DIR")):
        pytest.skip("ONNXRUNTIME_INCLUDE_DIR does not name the folder of onnxruntime_c_api.h")
    model, folder = exported
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    Path("libonnxruntime.so.1").symlink_to(library)
    source = ROOT / "examples/run_sparse_file.c"
    subprocess.run(
        ["gcc", "-Wall", "-Werror", source, "-I", headers, library, "-Wl,-rpath,.", "-o", "run"],
        check=True,
    )
    files = folder / "a.sparse.onnx", folder / "libprunelab.so"
    printed = subprocess.check_output(["./run", *files, "1", "3", "16", "16"])
    assert_agrees(
        lambda _: torch.tensor([list(map(float, printed.split()))]),
        model,
        torch.ones(1, 3, 16, 16),
        tolerance=5e-3,
    )


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(20, 8), nn.LayerNorm(8)
        self.all_three, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, tokens, mask):
        x = self.table(tokens)
        parts = self.all_three(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            *parts, mask[:, None, None], scale=0.3
        )
        return self.norm(x + self.out(attended.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_attention_is_one_node_that_gives_zeros_where_all_is_hidden(is_calibrated):
    model, tokens, mask = (
        sparse(Attending(), 0.3),
        torch.randint(20, (30, 9)),
        torch.rand(30, 9) > 0.3,
    )
    mask[1] = False
    calibration = [(tokens, mask)] if is_calibrated else None
    on_kernels(model, (tokens[2:4, :5], mask[2:4, :5]), calibration=calibration).export(
        "a.sparse.onnx"
    )
    graph = (proto := onnx.load("a.sparse.onnx")).graph
    assert {"MultiHeadAttention", "Softmax"} & {node.op_type for node in graph.node} == {
        "MultiHeadAttention"
    }
    (bias,) = (node.input[5] for node in graph.node if node.op_type == "MultiHeadAttention")
    graph.output.add(name=bias)
    session = open_session(proto.SerializeToString())
    feed = {"tokens": tokens.numpy(), "mask": mask.numpy()}
    assert session.run([bias], feed)[0].shape == (30, 2, 9, 9)  # as ONNX Runtime 1.20 needs it
    assert any(t.data_type == onnx.TensorProto.FLOAT16 for t in graph.initializer) == is_calibrated
    assert_agrees(
        prunelab.load("a.sparse.onnx"),
        model,
        tokens,
        mask,
        tolerance=5e-3 if is_calibrated else 1e-5,
    )


def test_export_evaluate_and_benchmark_take_the_ending(cli):
    run = cli.json(
        "--dataset digits --arch SimpleCNN --strategy OneShot --n_epochs 2 --goal_sparsity 0.7"
    )
    report = cli.json(f"export {run['run_dir']} --output out/a.sparse.onnx --no_latency")
    assert "4 in int16" in cli.last.err and Path("out/libprunelab.so").exists()
    assert report["format"] == "sparse_onnx" and report["bytes"] < 0.25 * report["source"]["bytes"]
    final = cli.json("evaluate --checkpoint out/a.sparse.onnx")["final"]
    assert final["test"]["loss"] == pytest.approx(run["final"]["test"]["loss"], rel=2e-3)
    assert final["modular_sparsity"] == pytest.approx(0.7, abs=1e-3)
    timed = cli.json("benchmark out/a.sparse.onnx --batch_size 2 --runtime onnxruntime")["batches"][
        0
    ]
    assert timed["model"]["onnxruntime"]["agrees"] and timed["source"]["onnxruntime"]["ms"] > 0
    assert "Try b.sparse.onnx" in cli.refusal(
        f"export {run['run_dir']} --format sparse_onnx --output b.onnx"
    )
    cli.json(f"export {run['run_dir']} --format onnx --output b.sparse.onnx --no_latency")
    assert {node.domain for node in onnx.load("b.sparse.onnx").graph.node} == {""}


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_result_exports_it(is_quantized):
    model, rows = (
        sparse(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), 0.3),
        torch.randn(64, 8),
    )
    result = prunelab.prune(model, rows, strategy="OneShot", goal_sparsity=0.6)
    if is_quantized:
        result = prunelab.quantize(result.model, rows, pipeline="calibrate")
    result.export("a.sparse.onnx")
    assert_agrees(
        prunelab.load("a.sparse.onnx"), result.model, rows, tolerance=0.03 if is_quantized else 2e-3
    )


@pytest.mark.drill
def test_compress_writes_it_with_lines_that_run_it():
    model, rows = (
        nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 3)),
        torch.randn(900, 64),
    )
    model[2].bias.data -= model(rows).mean(0).detach()  # so that it gives all three answers
    options = {"goal": "size", "max_drop": 40, "methods": "sparsity", "time_budget": 60}
    result = prunelab.compress(
        model, rows[:300], validation=rows[300:], output="a.sparse.onnx", **options
    )
    assert b"SparseLayers" in Path("a.sparse.onnx").read_bytes()
    names = {}
    exec("\n".join(result.metrics["compression"]["loading"]), names)
    assert_agrees(
        lambda _: torch.tensor(names["outputs"][0]),
        result.model,
        torch.zeros(1, 64),
        tolerance=0.02,
    )


@pytest.mark.parametrize("pool", [nn.MaxPool1d(2), nn.MaxPool1d((3,), 2, 1, ceil_mode=True)])
def test_a_pooled_signal_may_have_any_length(pool):
    model = nn.Sequential(nn.Conv1d(4, 4, 3), pool, nn.Conv1d(4, 4, 3))
    on_kernels(model, torch.randn(1, 4, 32)).export("a.sparse.onnx")
    for length in (20, 51):
        assert_agrees(prunelab.load("a.sparse.onnx"), model, torch.randn(2, 4, length))


def test_an_array_or_another_type_is_refused_by_name(exported):
    fast = on_kernels(nn.Sequential(nn.Linear(4, 2)), torch.ones(2, 4))
    with pytest.raises(prunelab.InputError, match="no tensor"):
        fast(np.ones((2, 4), np.float32))
    with pytest.raises(prunelab.InputError, match="double"):
        prunelab.load(exported[1] / "a.sparse.onnx")(torch.ones(1, 3, 8, 8).double())
