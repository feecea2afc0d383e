"""Seeded programs for the sparse kernels, and what PyTorch makes of them."""

import math
import random
from dataclasses import replace

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

from models.export.onnx_model import open_session
from models.runtime.program import Activation, Arithmetic, Axis, Curve, Grid, Program, Step

CURVES = {
    Activation(): lambda x: x,
    Activation(low=0.0): functional.relu,
    Activation(low=0.0, high=6.0): functional.relu6,
    Activation(Curve.LEAKY, 0.2): lambda x: torch.maximum(x, 0.2 * x),
    Activation(Curve.HARD_SWISH): lambda x: x * (x + 3).clamp(0, 6) / 6,
    Activation(Curve.SILU): lambda x: x * x.sigmoid(),
    Activation(Curve.GELU): lambda x: x * torch.special.ndtr(x),
    Activation(Curve.GELU_TANH): lambda x: functional.gelu(x, approximate="tanh"),
}


def drawn_grid(draw):
    """A step that is a power of two keeps the reference exact, up to ties."""
    zero = draw.choice([0, 0, 37, 128, 255])
    return Grid(2.0 ** draw.randint(-5, -3), zero, -zero, 255 - zero)


def drawn_weight(draw, shape, is_integer):
    numbers = np.random.default_rng(draw.getrandbits(32))
    weight = numbers.integers(-127, 128, shape) if is_integer else numbers.normal(size=shape)
    weight *= numbers.random(shape) < draw.choice([0, 0.05, 0.3, 1, 1])
    weight[numbers.random(shape[0]) < 0.2] = 0  # empty rows
    weight[:, numbers.random(shape[1]) < 0.2] = 0  # inputs that nothing reads
    if is_integer:
        return weight.astype(np.int8)
    return (weight / math.sqrt(math.prod(shape[1:]))).astype(np.float32)


def drawn_convolution(draw, names, n_inputs, grid, n_axes):
    groups = draw.choice([g for g in (1, 1, 1, 2, 3, n_inputs) if n_inputs % g == 0])
    most = 40 if n_axes else 700
    n_outputs = groups * draw.choice([n_inputs // groups, draw.randint(1, most // groups + 1)])
    keeps_size, axes = draw.random() < 0.5, [Axis(), Axis()]
    for _ in range(n_axes):
        window, dilation = draw.choice([1, 1, 2, 3, 3, 5]), draw.choice([1, 1, 1, 2, 3])
        span = (window - 1) * dilation
        axes.append(Axis(window, 1, dilation, span // 2, span - span // 2))
        if not keeps_size:
            padding = draw.randint(0, 3), draw.randint(0, 3)
            axes[-1] = Axis(window, draw.choice([1, 2, 2, 3]), dilation, *padding)
    shape = n_outputs, n_inputs // groups, axes[-2].window, axes[-1].window
    step = Step(
        *names,
        n_outputs,
        tuple(axes[-2:]),
        weight=drawn_weight(draw, shape, grid),
        groups=groups,
        activation=draw.choice(list(CURVES)[: 3 if grid else 8]),
        bias=np.array([draw.gauss(0, 1) for _ in range(n_outputs)], np.float32),
    )
    if not grid:
        return step
    steps = np.array([draw.uniform(0.5, 2) for _ in range(n_outputs)], np.float32)
    steps /= 200 * math.sqrt(step.weight[0].size)
    return replace(step, grid=drawn_grid(draw), weight_steps=steps)


def drawn_pooling(draw, names, n_channels, grid, _n_axes):
    windows = draw.randint(1, 3), draw.randint(1, 3)
    axes = [Axis(n, draw.randint(1, 3), 1, *[draw.randint(0, n // 2)] * 2) for n in windows]
    return Step(*names, n_channels, tuple(axes), rounds_up=draw.random() < 0.5, grid=grid)


def on_grid(values, grid):
    return (values / grid.step).round().clamp(grid.lowest, grid.highest) * grid.step


def expected(step, values):
    source, (window, stride, dilation, before, after) = (
        values[step.source].double(),
        zip(*step.axes, strict=True),
    )
    if step.weight is None:
        return functional.max_pool2d(source, window, stride, before, 1, step.rounds_up)
    weight, bias = torch.from_numpy(step.weight).double(), torch.from_numpy(step.bias).double()
    if step.grid:
        weight *= torch.from_numpy(step.weight_steps).view(-1, 1, 1, 1)
    source = functional.pad(source, (before[1], after[1], before[0], after[0]))
    result = functional.conv2d(source, weight, bias, stride, 0, dilation, step.groups)
    if step.residual:
        result = (on_grid(result, step.own_grid) if step.grid else result) + values[step.residual]
    result = CURVES[step.activation](result)
    return on_grid(result, step.grid) if step.grid else result


def drawn_program(seed, arithmetic):
    """Return a program with all its values as outputs, and its input as images."""
    draw, grid = random.Random(seed), None
    n_axes = draw.choice([0, 1, 2, 2, 2, 2])
    sides = (1, 1, draw.randint(1, 19), draw.randint(1, 37))[n_axes : n_axes + 2]
    shape = draw.choice([1, 2, 5, 23 if n_axes else 150]), draw.randint(1, 24 if n_axes else 400)
    images = 3 * torch.randn(*shape, *sides, generator=torch.Generator().manual_seed(seed))
    if arithmetic is Arithmetic.INT8:
        images = on_grid(images, grid := drawn_grid(draw))
    values, grids, steps, n_steps = {"0": images}, {"0": grid}, [], draw.randint(1, 5)
    while len(steps) < n_steps:
        source = str(draw.choice([len(steps), draw.randint(0, len(steps))]))
        kind = drawn_pooling if n_axes == 2 and draw.random() < 0.2 else drawn_convolution
        step = kind(
            draw, (source, str(len(steps) + 1)), values[source].shape[1], grids[source], n_axes
        )
        try:
            result = expected(step, values)
        except RuntimeError:  # The window is larger than its input.
            continue
        alike = [name for name, value in values.items() if value.shape == result.shape]
        if alike and step.weight is not None:
            step = replace(step, residual=draw.choice(alike), own_grid=grid and drawn_grid(draw))
        values[step.result], grids[step.result] = result, step.grid
        steps.append(step)
    program = Program(steps, {"0": shape[1]}, list(values)[1:], n_axes, {"0": grid} if grid else {})
    if arithmetic is Arithmetic.INT16:
        program.calibrate([as_tensor(program, images)])
    return program, images


def as_tensor(program, images):
    return images.reshape(images.shape[:2] + images.shape[4 - program.n_axes :])


def graph_of(content, n_outputs):
    names = [f"output_{number}" for number in range(1 + n_outputs)]
    node = helper.make_node("SparseLayers", ["program", "input"], names, domain="prunelab")
    values = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ("input", *names)]
    stored = numpy_helper.from_array(np.frombuffer(content, np.uint8), "program")
    graph = helper.make_graph([node], "one node", values[:1], values[1:], [stored])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("prunelab", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def in_onnx_runtime(program, tensor):
    """Return whether 16 bits saturated, and the outputs."""
    session = open_session(graph_of(program.packed(), len(program.outputs)))
    report, *outputs = session.run(None, {"input": tensor.numpy()})
    for again in session.run(None, {"input": tensor.numpy()})[1:]:  # It now knows its threads.
        assert any(np.array_equal(again, output, equal_nan=True) for output in outputs)
    return bool(report[0]), list(map(torch.from_numpy, outputs))


def check(seed, arithmetic, run=in_onnx_runtime):
    """Each step is compared on the kernels' own inputs, so that one rounding does not spread."""
    program, images = drawn_program(seed, arithmetic)
    has_saturated, every = run(program, as_tensor(program, images))
    assert not has_saturated, seed
    values = {"0": images}
    for step, found in zip(program.steps, every, strict=True):
        wanted = expected(step, values)
        assert found.numel() == wanted.numel(), seed
        values[step.result] = found.view(wanted.shape)
        error, largest = (values[step.result] - wanted).abs(), max(1, wanted.abs().max())
        if arithmetic is Arithmetic.INT8:
            most = step.grid.step + (step.own_grid or step.grid).step
            assert error.max() <= most and (error > 0).sum() <= 1 + 0.002 * error.numel(), seed
        else:
            assert error.max() <= (0.02 if arithmetic is Arithmetic.INT16 else 1e-5) * largest, seed
    # With one output, a value takes the room of earlier ones.
    (last,) = run(replace(program, outputs=program.outputs[-1:]), as_tensor(program, images))[1]
    assert torch.equal(last, every[-1]), seed
