import pytest
import torch
from torch import nn

from models.kernels.stand_ins import repeatable_pooling
from runners.loop.update import Wrapped
from tests.support.fake_gpu import GPU, fake_driver
from utilities.devices import set_determinism


class Replayed(nn.Linear):
    """Like a CUDA graph, it gives every call's outputs in the same memory."""

    def __init__(self, pack):
        super().__init__(1, 1)
        self.pack, self.memory = pack, torch.zeros(2)

    def forward(self, images):
        return self.pack(self.memory.copy_(images))


@pytest.mark.parametrize(
    "pack", [lambda x: x, lambda x: (x, x[:1]), lambda x: {"logits": x, "rest": [x, None]}]
)
def test_every_output_of_a_cuda_graph_outlasts_the_next_replay(monkeypatch, pack):
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    module = Replayed(pack)
    wrapped = Wrapped(module, torch.optim.SGD(module.parameters()), True, True, True)
    first = wrapped(torch.tensor([1.0, 2.0]))
    wrapped(torch.zeros(2))
    torch.testing.assert_close(first, pack(torch.tensor([1.0, 2.0])))


def test_the_compiler_sees_the_repeatable_pooling_and_is_told_to_repeat(monkeypatch):
    import torch._inductor.config

    targets = []

    def backend(graph, example_inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    compile_module = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda m, **_: compile_module(m, backend=backend, fullgraph=True)
    )
    monkeypatch.setattr(torch._inductor.config, "deterministic", False)
    module = nn.Sequential(nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d(3))
    with fake_driver():
        set_determinism(True, GPU)
        stand_ins = repeatable_pooling(GPU)
        wrapped = Wrapped(module, torch.optim.SGD(module.parameters()), True, True, False)
    assert torch._inductor.config.deterministic
    images = torch.rand(2, 1, 5, 5)
    with stand_ins:
        pooled = wrapped(images)
    torch.testing.assert_close(pooled, module(images))
    assert targets and not any("adaptive" in target for target in targets)
