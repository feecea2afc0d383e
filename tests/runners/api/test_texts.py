"""Strings as data: a SentenceTransformer as it is, and a Hugging Face model with its tokenizer."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pyarrow
import pytest
import torch
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import nn
from torch.utils.data import DataLoader, Subset
from transformers import T5Config, T5ForConditionalGeneration

import prunelab
from runners.compress.metric_scorer import MetricScorer, sample_hashes
from runners.resolve.own_data import OwnData
from runners.resolve.texts import with_tokenized_texts, with_validation_texts
from tests.support.text_models import (
    N_POSITIONS,
    bert,
    embedder,
    saved,
    sentences,
    texts,
    tokenizer,
)
from utilities.calls import Arguments
from utilities.errors import InputError

TEXTS = texts(100)
ODD_TEXTS = ["", "gooda", "badb " * 500, "unknown words", *texts(3, seed=5)]
ONE_SHOT = {"strategy": "OneShot", "goal_sparsity": 0.5, "verbose": False}


def split_of(data, model, tokenizer=None):
    return with_tokenized_texts(OwnData(data), model, tokenizer).train


def from_file(path, strings):
    session = onnxruntime.InferenceSession(path)
    assert [output.name for output in session.get_outputs()] == ["sentence_embedding"]
    feed = tokenizer()(strings, padding=True, truncation=True, max_length=N_POSITIONS)
    return session.run(None, {key: np.array(value) for key, value in feed.items()})[0]


def test_a_pruned_sentence_transformer_encodes_saves_and_exports():
    options = {"prompts": {"query": "query "}, "default_prompt_name": "query", "truncate_dim": 24}
    model = embedder(**options)
    before = model.encode(ODD_TEXTS)
    result = prunelab.prune(model, TEXTS, validation=texts(20, 1), goal_sparsity=0.5, verbose=False)
    after = result.model.encode(ODD_TEXTS)
    assert np.array_equal(model.encode(ODD_TEXTS), before)
    assert 0 < np.abs(after - before).mean() < 0.05
    result.model.save("small")
    np.testing.assert_allclose(SentenceTransformer("small").encode(ODD_TEXTS), after, atol=1e-6)
    result.export("small.onnx", verbose=False)
    prompted = [f"query {text}" for text in ODD_TEXTS]
    np.testing.assert_allclose(from_file("small.onnx", prompted), after, atol=1e-5)
    np.testing.assert_allclose(from_file("small.onnx", prompted[1:2]), after[1:2], atol=1e-5)


def test_batches_give_the_vectors_of_encode():
    model = embedder(include_prompt=False, prompts={"q": "query "}, default_prompt_name="q")
    (batch,) = replace(split_of(ODD_TEXTS, model), batch_size=9).evaluation_batches(9)
    found = Arguments((), batch.content)(model)["sentence_embedding"]
    distances = torch.cdist(model.encode(ODD_TEXTS, convert_to_tensor=True).clone(), found)
    assert distances.min(1).values.max() < 1e-5


@pytest.mark.drill
def test_compress_bounds_the_cosine_on_texts_that_it_splits_off():
    model, given = embedder(), [*texts(500), *(" ".join(texts(4, seed)) for seed in (2, 3, 4))]
    result = prunelab.compress(
        model, given, goal="size", max_drop=3, time_budget=20, output="small.onnx"
    )
    assert isinstance(result.model, SentenceTransformer)
    report, unseen = result.metrics["compression"], texts(200, seed=1)
    assert report["measure"] == "cosine"
    longest = max(map(len, tokenizer()(texts(500))["input_ids"]))
    assert f"95% of the training texts have at most {longest} tokens." in " ".join(report["notes"])
    assert report["after"]["bytes"] < report["before"]["bytes"]
    assert (from_file("small.onnx", unseen) * model.encode(unseen)).sum(1).mean() > 0.97


def test_a_metric_that_encodes_gets_its_margin():
    model, first, second = embedder(), texts(100, 1), texts(100, 2)
    gold = (model.encode(first) * model.encode(second)).sum(1)

    def spearman(model):
        return 100 * spearmanr((model.encode(first) * model.encode(second)).sum(1), gold)[0]

    small = prunelab.prune(model, TEXTS, metric=spearman, **ONE_SHOT).model
    comparison = MetricScorer(spearman, model).compare(small)
    assert comparison.drop == pytest.approx(100 - spearman(small))
    assert comparison.spread.n_samples == 200
    assert 0 < comparison.spread.error < 5


def test_a_text_is_known_whatever_it_is_padded_with():
    model = embedder()
    alone = sample_hashes(Arguments((), split_of(["gooda"], model).first_batch.content))
    assert sample_hashes(Arguments((model.preprocess(["gooda", TEXTS[0]]),)))[:1] == alone


def test_an_accelerated_sentence_transformer_encodes_in_its_graph(monkeypatch):
    model = embedder(include_prompt=False)
    expected, prompted = (model.encode(ODD_TEXTS, prompt=prompt) for prompt in (None, "query "))
    fast = prunelab.accelerate(model, TEXTS, calibration=TEXTS, tune=False, verbose=False)
    fast.encode(ODD_TEXTS)  # The first call of a kind is compared with PyTorch's.
    np.testing.assert_allclose(fast.encode(ODD_TEXTS, prompt="query "), prompted, atol=2e-3)
    monkeypatch.setattr(type(model[0]), "forward", None)
    np.testing.assert_allclose(fast.encode(ODD_TEXTS), expected, atol=2e-3)


def test_a_classifier_takes_labelled_strings_with_its_tokenizer():
    model, validation = bert(), sentences(50, 1)
    result = prunelab.prune(model, TEXTS, validation=validation, tokenizer=tokenizer(), **ONE_SHOT)
    strings, labels = zip(*validation, strict=True)
    logits = result.model(**tokenizer()(list(strings), padding=True, return_tensors="pt")).logits
    scores = result.metrics["final"]["val"]
    assert scores["accuracy"] == pytest.approx(np.mean(logits.argmax(1).numpy() == labels))
    loss = nn.functional.cross_entropy(logits, torch.tensor(labels))
    assert scores["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_a_cross_encoder_takes_pairs():
    model, pairs = bert(num_labels=1), list(zip(TEXTS, texts(100, 1), strict=True))
    expected = tokenizer()(*pairs[0], truncation=True, max_length=N_POSITIONS)
    wrapped = CrossEncoder(saved(model, "cross"))
    for split in (split_of(pairs, model, tokenizer()), split_of(pairs, wrapped)):
        assert {key: t.tolist() for key, t in split.source[0].tokens.items()} == dict(expected)
    small = prunelab.prune(wrapped, pairs, **ONE_SHOT).model
    assert 0.8 < np.corrcoef(small.predict(pairs), wrapped.predict(pairs))[0, 1] < 1


@pytest.mark.parametrize(
    "form",
    [tuple, set, np.array, pyarrow.array, lambda t: Subset(t, range(len(t))), np.vstack],
)
def test_any_column_of_strings_is_cut_to_the_models_length(form):
    split = split_of(form(ODD_TEXTS[:4]), bert(), tokenizer())
    assert sorted(map(len, split.source)) == [2, 3, 4, N_POSITIONS]


def test_texts_that_differ_only_in_case_are_not_on_both_sides():
    split = split_of([*TEXTS, *map(str.upper, TEXTS)], bert(), tokenizer())
    own = with_validation_texts(OwnData(split))
    assert (len(own.train), len(own.validation)) == (160, 20)


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        (TEXTS, None, "Pass its tokenizer too"),
        (sentences(9), None, "Pass its tokenizer too"),
        (TEXTS, "bert-base-uncased", "and got a str"),
        ([None, *TEXTS], ..., "Sample 0 of the training data is None"),
        (np.array([*TEXTS, np.nan], object), ..., "Sample 100 of the training data is nan"),
        ((TEXTS, [0, 1] * 50), ..., r"list\(zip\(texts, labels\)\)"),
        (np.array(sentences(9)), ..., "such as '0', seem to be labels"),
        ([("gooda", 1), ("bada", None)], ..., "has to be a number"),
        (DataLoader(TEXTS, 10), ..., "tokenizer= is for data that is a list"),
        ([("gooda", 1), ("bada", -1)], ..., "Text 1 of the training data has the label -1"),
        ([("gooda", 1.0)], ..., "classes are the integers from 0 to 1"),
        ([], ..., "The training data is empty"),
        (TEXTS[:5], ..., "5 texts are too few"),
        (["gooda"] * 50, ..., "are the same to the model"),
    ],
)
def test_unfit_texts_are_refused(data, given, message):
    given = tokenizer() if given is ... else given
    with pytest.raises(InputError, match=message):
        prunelab.compress(bert(), data, tokenizer=given, verbose=False)


def test_an_encoder_decoder_asks_for_its_targets():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer()), **sizes))
    with pytest.raises(InputError, match="needs dicts that hold its targets"):
        prunelab.quantize(model, TEXTS, tokenizer=tokenizer(), verbose=False)


def test_another_models_tokenizer_is_refused():
    other = tokenizer()
    other.add_tokens("new")
    with pytest.raises(InputError, match="Text 1 of the training data has a token that the model"):
        prunelab.prune(bert(), ["gooda", "new"], tokenizer=other)


def test_a_sentence_transformer_refuses_pairs_labels_and_another_tokenizer():
    model = embedder()
    for data in (sentences(9), list(zip(TEXTS, TEXTS, strict=True))):
        with pytest.raises(InputError, match="Pass a flat list of strings"):
            prunelab.prune(model, data)
    with pytest.raises(InputError, match="has a tokenizer of its own"):
        prunelab.prune(model, TEXTS, tokenizer=tokenizer())
    with pytest.raises(InputError, match="a batch holds none"):
        prunelab.prune(model, DataLoader(TEXTS, 10))


def test_a_loss_gets_its_strings_if_there_is_no_tokenizer():
    def loss(model, batch):
        tokens = tokenizer()(list(batch[0]), padding=True, return_tensors="pt")
        return model(**tokens, labels=batch[1]).loss

    result = prunelab.prune(bert(), sentences(20), loss=loss, **ONE_SHOT)
    assert result.metrics["final"]["modular_sparsity"] == pytest.approx(0.5, abs=0.01)


class Filling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def forward(self, features):
        features["y"] = self.layer(features.pop("x")) * {"double": 2}[features["mode"]]
        return features


def test_a_model_that_fills_its_one_dict_is_pruned_and_exported():
    batches = [{"x": torch.randn(16, 8), "mode": "double"} for _ in range(4)]
    result = prunelab.prune(Filling(), batches, goal_sparsity=0.5, verbose=False)
    assert all(list(batch) == ["x", "mode"] for batch in batches)
    result.export("small.onnx", verbose=False)
    x = batches[0]["x"]
    (found,) = onnxruntime.InferenceSession("small.onnx").run(["y"], {"x": x.numpy()})
    np.testing.assert_allclose(found, 2 * result.model.layer(x).detach(), atol=1e-5)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_splices_show_the_teacher_new_texts(is_labelled):
    model, n_new = bert(), {}
    data = [(text, n % 2) for n, text in enumerate(TEXTS)] if is_labelled else TEXTS
    known = {tuple(ids) for ids in tokenizer()(TEXTS, truncation=True)["input_ids"]}

    def note(module, inputs, _output):
        if module.training and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            seen.update(tuple(ids[ids != module.padding_idx].tolist()) for ids in inputs[0])

    for share in (0.0, 0.75):
        seen, settings = set(), {"goal_sparsity": 0.5, "n_epochs_per_phase": 2, "verbose": False}
        with nn.modules.module.register_module_forward_hook(note):
            prunelab.prune(model, data, tokenizer=tokenizer(), distill_splices=share, **settings)
        n_new[share] = len(seen - known)
    assert n_new[0.0] <= len(TEXTS) / 2 and n_new[0.75] > len(TEXTS)


def test_splices_are_refused_for_tensors_and_for_a_recorded_teacher():
    settings = {"goal_sparsity": 0.5, "distill_splices": 0.5, "verbose": False}
    with pytest.raises(InputError, match="needs strings"):
        prunelab.prune(nn.Linear(4, 3), torch.randn(20, 4), **settings)
    with pytest.raises(InputError, match="Use a live teacher"):
        prunelab.prune(bert(), TEXTS, tokenizer=tokenizer(), teacher_outputs="recorded", **settings)
