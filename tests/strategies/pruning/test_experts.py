"""Mixtures of experts, whose matrices are stacked in bare parameters."""

import pytest
import torch
from torch import nn

import prunelab
from tests.support.drills import drill
from tests.support.hugging_face import N_WORDS, padded_text, tiny

TEXTS = [padded_text(seed, 0) for seed in range(4)]
ONE_SHOT = {"strategy": "OneShot", "goal_sparsity": 0.5}


def stacks(model):
    return [p for name, p in model.named_parameters() if ".experts." in name and p.dim() == 3]


@pytest.mark.parametrize("kernel", ["grouped_mm", drill("eager"), drill("batched_mm")])
def test_the_experts_are_pruned_and_counted(kernel):
    model = tiny("MixtralForCausalLM", experts_implementation=kernel)
    result = prunelab.prune(model, TEXTS, allocation="uniform", **ONE_SHOT)
    assert [(stack == 0).float().mean() for stack in stacks(result.model)] == [0.5, 0.5]
    # For each of ten tokens: attention's projections, two experts and the head, and the router.
    prunable, router = 10 * 16 * (4 * 16 + 2 * 3 * 32 + N_WORDS), 10 * 16 * 4
    final = result.metrics["final"]
    assert final["baseline_inference_flops"] == prunable + router
    assert final["nonzero_inference_flops"] == prunable // 2 + router


@pytest.mark.parametrize("name", ["MixtralForCausalLM", drill("GptOssForCausalLM")])
def test_fitted_experts_keep_their_outputs_better_than_by_magnitude(name):
    model, errors = tiny(name, initializer_range=0.2), []
    for method in ("alps", "magnitude"):
        options = {"method": method, "exclude": "lm_head,*.self_attn", "pattern": "2:4"}
        pruned = prunelab.prune(model, TEXTS, strategy="OneShot", **options).model
        errors.append(
            (pruned(**TEXTS[0]).logits - model(**TEXTS[0]).logits)[TEXTS[0]["labels"] >= 0].norm()
        )
    assert errors[0] < 0.9 * errors[1]
    by_input = stacks(pruned)[0].movedim(1 if name.startswith("Gpt") else 2, -1)
    assert (by_input.reshape(-1, 4).count_nonzero(1) == 2).all()


def test_the_default_recipe_and_a_pruner_reach_the_experts():
    result = prunelab.prune(tiny("MixtralForCausalLM"), TEXTS, retrain_schedule_init=0.01)
    assert all((stack == 0).any() for stack in stacks(result.model))
    model = tiny("MixtralForCausalLM")
    prunelab.Pruner(model, torch.optim.SGD(model.parameters()), n_steps=1, strategy="IMP").start()
    assert all((stack == 0).float().mean() > 0.8 for stack in stacks(model))


class Gathering(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.stack = nn.Linear(8, 8), nn.Parameter(torch.randn(3, 8, 50))

    def forward(self, rows):
        rows = self.first(rows)
        return torch.einsum("bi,bio->bo", rows, self.stack[rows[:, :3].argmax(1)])


def test_a_stack_that_stays_dense_lowers_the_speed_up():
    final = prunelab.prune(Gathering(), torch.randn(64, 8), **ONE_SHOT).metrics["final"]
    assert final["theoretical_speedup"] == (64 + 400) / (32 + 400)
