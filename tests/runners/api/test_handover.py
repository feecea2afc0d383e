"""The model that a call returns is the one that it has reported on."""

import copy
import functools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from tests.support.drills import drill
from tests.support.fake_gpu import fake_driver
from tests.support.own_models import UNTRAINED, Net, loader, net, samples

ONE_SHOT = {"strategy": "OneShot", "goal_sparsity": 0.5, "allocation": "uniform"}


def compiled(model):
    model.forward = torch.compile(model.forward, backend="eager")


def decorated(model):
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)


def by_a_global_variable(model):
    model.forward = eval(
        "lambda features: [usual(features) for _ in 'a'][0]", {"usual": model.forward}
    )


def by_a_default(model):
    model.head.forward = lambda rows, weight=model.head.weight, bias=model.head.bias: (
        rows @ weight.T + bias
    )


def bound_again(model):
    usual = model.forward
    model.forward = types.MethodType(lambda self, features: usual(features), model)


def in_a_partial(model):
    usual = model.body.forward
    model.body.forward = functools.partial(lambda scale, rows: scale * usual(rows), 1)


def in_a_hook(model):
    head = model.head
    head.register_forward_hook(
        lambda _, given, __: functional.linear(*given, head.weight, head.bias)
    )


@pytest.mark.parametrize(
    "wrap",
    [
        drill(compiled),
        decorated,
        by_a_global_variable,
        by_a_default,
        bound_again,
        in_a_partial,
        in_a_hook,
    ],
)
def test_a_copy_computes_with_its_own_weights(wrap):
    wrap(model := net().eval())
    features = samples()[0]
    dense = model(features)
    result, wanted = (prunelab.prune(m, features, **ONE_SHOT) for m in (model, net()))
    torch.testing.assert_close(result.model(features), wanted.model.eval()(features))
    assert model(features).equal(dense)


def test_a_copy_that_cannot_be_parted_from_its_original_is_refused():
    class Delegating(Net):
        def forward(self, features):
            return model.head(self.body(features))

    with pytest.raises(prunelab.InputError, match=r"the original's head\.weight"):
        prunelab.prune(model := Delegating(), loader(), **ONE_SHOT)


def test_a_layer_that_computes_with_a_stale_copy_of_its_weight_is_refused():
    class Caching(nn.Linear):
        transposed = None

        def forward(self, rows):
            if self.transposed is None:
                self.transposed = self.weight.detach().T.clone()
            return rows @ self.transposed + self.bias

    with pytest.raises(prunelab.InputError, match="runs 0 without reading the weight"):
        prunelab.prune(nn.Sequential(Caching(8, 3)), loader(), **ONE_SHOT)


def test_a_model_that_its_state_dict_does_not_restore_is_not_handed_over():
    class Warming(Net):
        scale = 1

        def forward(self, features):
            self.scale += self.training
            return self.scale * super().forward(features)

    with pytest.raises(prunelab.RunError, match=r"val\.loss is .* state_dict lacks"):
        prunelab.prune(Warming(), loader(), validation=loader(), strategy="GMP", n_epochs=2)

    model = net()
    model.head.register_load_state_dict_post_hook(lambda head, _: head.reset_parameters())
    with pytest.raises(prunelab.RunError, match="non-zero parameters, and its report says"):
        prunelab.prune(model, samples()[0], **UNTRAINED)


@pytest.mark.parametrize(
    "call",
    [
        functools.partial(prunelab.prune, **ONE_SHOT),
        functools.partial(prunelab.prune, strategy="GMP", n_epochs=2),
        functools.partial(prunelab.quantize, pipeline="calibrate"),
        drill(
            functools.partial(
                prunelab.compress, goal="size", methods="sparsity", max_drop=50, time_budget="20s"
            )
        ),
    ],
)
def test_a_source_in_training_mode_gives_a_result_that_scores_as_reported(call):
    model, (features, labels) = net().train(), samples(200, 1)
    result = call(model, loader(), validation=loader(200, 1))
    accuracy = (result.model(features).argmax(1) == labels).float().mean().item()
    assert not any(module.training for module in result.model.modules()) and model.training
    assert accuracy == pytest.approx(result.metrics["final"]["val"]["accuracy"], abs=0.011)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 32).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 32, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, features):
        return self.base(features) + self.up(self.down(features))


@pytest.mark.parametrize("options", [{}, {"exclude": "0.up,0.down"}, {"recipe": "paper"}])
def test_a_new_adapter_learns(options):
    model = nn.Sequential(Adapted(), nn.ReLU(), nn.Linear(32, 3).requires_grad_(False))
    result = prunelab.prune(model, loader(), goal_sparsity=0.6, **options)
    adapter = result.model[0]
    assert adapter.up.weight.count_nonzero() >= 8 and adapter.down.weight.count_nonzero() >= 4
    assert "0.up.weight" in [tensor["name"] for tensor in result.metrics["left_alone"]]


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_a_call_works_under_the_new_tf32_switch_and_leaves_it_as_it_was(precision):
    backends = torch.backends
    owners = backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    with fake_driver(), backends.flags(fp32_precision=precision):
        before = [owner.fp32_precision for owner in owners]
        prunelab.prune(net(), loader(), **ONE_SHOT | {"allocation": "error"})
        assert [owner.fp32_precision for owner in owners] == before


def test_a_stored_call_whose_loss_draws_on_the_gpu_is_found_again():
    def loss(model, batch):
        noise = torch.rand((), generator=torch.cuda.default_generators[0], device="cpu")
        return functional.cross_entropy(model(batch[0]), batch[1]) + noise

    reused = []
    with fake_driver():
        for seed in range(2):
            torch.cuda.default_generators[0].manual_seed(seed)
            result = prunelab.prune(net(), loader(), loss=loss, out_dir="runs", **UNTRAINED)
            reused.append(result.metrics["reused"])
    assert reused == [False, True]


def test_calls_from_two_threads_give_what_each_gives_alone():
    def weights(model):
        options = {"strategy": "GMP", "n_epochs": 4, "verbose": False}
        return prunelab.prune(model, loader(shuffle=True), **options).metrics["weights_sha256"]

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(weights, [net(), net()]))
    assert found == [weights(net())] * 2


def test_messages_name_keywords_and_no_flags(capsys):
    with pytest.raises(prunelab.InputError, match="so batch_size=8 has no effect"):
        prunelab.prune(net(), loader(), batch_size=8)
    prunelab.prune(net(), loader(), n_epochs=5, **UNTRAINED)
    assert "--" not in capsys.readouterr().err


class Fusing(nn.Module):
    """`fuse` makes the matrix that stands in for two layers, which never run."""

    def __init__(self, fuse):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(16, 3)
        self.fused = fuse(torch.cat([self.left.weight, self.right.weight]).detach())

    def forward(self, features):
        matrix = self.fused.float()
        return self.head(features @ (matrix if len(matrix) == 8 else matrix.T))


@pytest.mark.parametrize(
    "fuse",
    [nn.Buffer, nn.Parameter, lambda w: w.T.bfloat16(), lambda w: w * torch.arange(1, 17)[:, None]],
)
def test_a_fused_copy_of_idle_weights_is_refused_unless_they_are_excluded(fuse):
    with pytest.raises(prunelab.InputError, match=r"a copy of left\.weight.* right\.weight"):
        prunelab.prune(Fusing(fuse), loader(), **ONE_SHOT)
    result = prunelab.prune(Fusing(fuse), loader(), exclude=["left", "right"], **ONE_SHOT)
    assert result.model.head.weight.count_nonzero() == 24


def test_idle_weights_without_a_stale_copy_are_pruned():
    class Renewing(Fusing):
        def train(self, mode=True):
            self.fused = torch.cat([self.left.weight, self.right.weight]).detach()
            return super().train(mode)

    features = samples()[0]
    assert prunelab.prune(Renewing(nn.Buffer), features, **ONE_SHOT).model.fused.eq(0).sum() == 64
    model = Fusing(lambda w: nn.Buffer(torch.randn_like(w)))  # a fixed projection
    model.auxiliary = copy.deepcopy(model.head)
    assert prunelab.prune(model, features, **ONE_SHOT).model.head.weight.count_nonzero() == 24
