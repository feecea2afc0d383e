"""Labels and padding in the batches of `prunelab.prune`."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from strategies.tasks.batch_roles import BatchRoles
from tests.support.drills import drill
from tests.support.hugging_face import padded_text, tiny
from utilities.calls import Arguments

BRIEF = {"goal_sparsity": 0.5, "retrain_schedule_init": 0.01}
ONE_SHOT = {"goal_sparsity": 0.5, "strategy": "OneShot"}


def translations(filler=1):
    """Both texts are equally long, so that their shapes cannot tell them apart."""
    return [padded_text(n, filler) | {"labels": padded_text(n + 9, 1)["labels"]} for n in range(2)]


@pytest.mark.parametrize("name", ["Bart", "T5", drill("M2M100")])
def test_a_teacher_decodes_the_same_tokens_as_its_student(name):
    """With nothing pruned and a rate near 0, the student is its teacher's copy."""
    model, data = tiny(f"{name}ForConditionalGeneration"), translations()
    result = prunelab.prune(
        model, data, goal_sparsity=0.0, method="magnitude", allocation="global", distill_weight=1,
        retrain_schedule_init=1e-12,
    )  # fmt: skip
    (loss,) = (
        v for line in result.run.snapshots() for k, v in line.items() if k == "finetune.train.loss"
    )
    assert loss == pytest.approx(0, abs=1e-5)
    inputs = result._inputs.arguments
    assert list(inputs.keywords) == ["input_ids", "attention_mask", "decoder_input_ids"]
    torch.testing.assert_close(inputs(model).logits, model(**data[0]).logits[:5])


def without_mask(filler):
    return [{k: v for k, v in padded_text(n, filler).items() if "mask" not in k} for n in range(2)]


def questions(filler):
    answers = dict.fromkeys(("start_positions", "end_positions"), torch.ones(16).long())
    texts = (padded_text(n, filler) for n in range(2))
    return [{k: v for k, v in text.items() if k != "labels"} | answers for text in texts]


def texts(filler, **options):
    return [padded_text(n, filler, **options) for n in range(2)]


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("LlamaForCausalLM", texts, BRIEF),
        ("OPTForCausalLM", texts, ONE_SHOT),
        drill("LlamaForCausalLM", texts, ONE_SHOT | {"allocation": "error"}),
        drill("LlamaForCausalLM", lambda filler: texts(filler, left=True), BRIEF),
        drill("LlamaForCausalLM", without_mask, BRIEF | {"distill_blocks": 1.0}),
        drill("BertForTokenClassification", texts, BRIEF),
        drill("BertForQuestionAnswering", questions, ONE_SHOT | {"allocation": "error"}),
        drill("T5ForConditionalGeneration", translations, BRIEF),
    ],
)
def test_the_tokens_under_the_padding_change_nothing(name, data, options):
    first, second = (prunelab.prune(tiny(name), data(filler), **options) for filler in (5, 17))
    torch.testing.assert_close(first.masks, second.masks)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())


def test_each_layer_of_an_encoder_decoder_gets_its_own_sides_positions():
    batch = translations()[0]
    positions = BatchRoles().positions(
        tiny("BartForConditionalGeneration"), Arguments((), batch), None
    )
    values, sides = torch.randn(16, 10, 4), (batch["attention_mask"] == 1, batch["labels"] != -100)
    layers = {"encoder.layers.0.fc1": 0, "decoder.layers.0.encoder_attn.k_proj": 0}
    layers |= {"decoder.layers.0.encoder_attn.q_proj": 1, "decoder.layers.0.fc1": 1}
    for name, side in layers.items():
        assert positions.in_layer(f"model.{name}", values).equal(values[sides[side]])


def test_a_language_model_is_scored_where_it_predicts_a_label():
    batch = {
        "input_ids": torch.ones(1, 5).long(),
        "labels": torch.tensor([[-100, -100, 7, 8, -100]]),
    }
    positions = BatchRoles().positions(tiny("LlamaForCausalLM"), Arguments((), batch), None)
    places = torch.arange(5.0).view(1, 5, 1)
    assert positions.in_output(places).flatten().tolist() == [1, 2]
    assert positions.in_layer("lm_head", places).flatten().tolist() == [0, 1, 2, 3]


class Conditioned(nn.Module):
    """Its `class_labels` are an input, and `wanted` is what only its loss reads."""

    def __init__(self):
        super().__init__()
        self.classes, self.layer = nn.Embedding(3, 8), nn.Linear(8, 8)

    def forward(self, noise, class_labels, scale=None, wanted=None):
        output = self.layer(noise + self.classes(class_labels)) * (1 if scale is None else scale)
        return {"sample": output} | (
            {} if wanted is None else {"loss": functional.mse_loss(output, wanted)}
        )


def test_labels_are_what_only_the_loss_needs():
    batch = {"noise": torch.randn(40, 8), "class_labels": torch.arange(40) % 3}
    batch |= {"scale": torch.ones(40, 1), "wanted": torch.randn(40, 8)}
    inputs = prunelab.prune(Conditioned(), [batch], **ONE_SHOT)._inputs
    assert list(inputs.arguments.keywords) == ["noise", "class_labels", "scale"]
    inputs = prunelab.prune(tiny("BertForQuestionAnswering"), questions(0), **ONE_SHOT)._inputs
    assert list(inputs.arguments.keywords) == ["input_ids", "attention_mask"]


class Wrapper(nn.Module):
    def __init__(self, model, **fixed):
        super().__init__()
        self.model, self.fixed = model, fixed

    def forward(self, **keywords):
        return self.model(**keywords, **self.fixed)


@pytest.mark.parametrize("return_dict", [True, False])
def test_a_wrapped_language_model_keeps_its_own_loss(return_dict):
    model, (batch, _) = Wrapper(tiny("LlamaForCausalLM"), return_dict=return_dict), texts(0)
    result = prunelab.prune(model, [batch], validation=[batch], **ONE_SHOT)
    assert result.metrics["final"]["val"]["loss"] == pytest.approx(result.model(**batch)[0].item())
