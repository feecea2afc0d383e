"""The settings that a search chooses for a model."""

from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import prunelab
from runners.compress import propose
from runners.compress.trials import Candidate, Method
from tests.support.text_models import bert, texts, tokenizer

SEARCH = {"goal": "size", "max_drop": 50, "measure": "agreement", "verbose": False}


def classifier(n_classes):
    """Its classes are about equally frequent, as `compress` refuses a model with one answer."""
    model, batch = bert(num_labels=n_classes), texts(100)
    with torch.no_grad():
        logits = model(**tokenizer()(batch, padding=True, return_tensors="pt")).logits
        model.classifier.bias -= logits.median(0).values
    return model


@pytest.mark.drill
@pytest.mark.parametrize(("n_classes", "expected"), [(4, 1e-4), (32, 6e-4)])
def test_few_outputs_lower_the_rate(monkeypatch, n_classes, expected):
    """The weights have a deviation of 0.2."""
    rates = []
    monkeypatch.setattr(
        propose.Proposer, "next", lambda p, _: rates.append(p.training_speed().rate)
    )
    model, settings = classifier(n_classes), SEARCH | {"retrain_optimizer": "adamw"}
    prunelab.compress(model, texts(300), tokenizer=tokenizer(), output="a.safetensors", **settings)
    assert rates == [expected]


@pytest.mark.drill
@pytest.mark.parametrize(
    ("pattern", "budget", "n_samples"),
    [
        ("channel", 300, 512),
        ("channel", 1000, 1200),
        ("channel", 10**5, 2048),
        ("unstructured", 10**5, 1024),
    ],
)
def test_strings_are_spliced_and_the_fit_grows_with_the_budget(script, pattern, budget, n_samples):
    script(
        Candidate(method=Method(pattern=pattern), kept=0.6, n_steps=8, optimizer="adamw", rate=1e-4)
    )
    settings = SEARCH | {"time_budget": budget, "out_dir": "runs", "output": "a.safetensors"}
    prunelab.compress(classifier(4), texts(300), tokenizer=tokenizer(), **settings)
    configs = [yaml.safe_load(path.read_text()) for path in Path("runs").glob("*/config.yaml")]
    (retrained,) = (config for config in configs if config.get("distill_splices"))
    assert (retrained["calibration_size"], retrained["distill_splices"]) == (n_samples, 0.75)


@pytest.mark.drill
def test_a_chain_of_narrowings_says_once_what_it_left_alone(script):
    first = Candidate(method=Method(pattern="channel"), kept=0.7)
    script(first, Candidate(method=first.method, kept=0.3, start=first))
    settings = {"tokenizer": tokenizer(), "output": "a.safetensors", "target_size": 1000}
    model = classifier(4)
    model.resize_token_embeddings(2000, mean_resizing=False)
    result = prunelab.compress(model, texts(300), verbose=False, **settings)
    (note,) = (n for n in result.metrics["compression"]["notes"] if "word_embeddings" in n)
    assert note.startswith("Not pruned")


@pytest.mark.drill
def test_a_fit_takes_only_so_many_bytes_of_inputs(script, monkeypatch):
    monkeypatch.setattr("runners.compress.flags.CALIBRATION_BYTES", 95 * 16 * 4)
    script(Candidate(method=Method(pattern="unstructured"), kept=0.5))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4, bias=False))
    rows = torch.randn(60, 16)
    settings = SEARCH | {"out_dir": "runs", "output": "a.safetensors", "max_drop": 20}
    prunelab.compress(model, rows[:30], validation=rows[30:], **settings)
    configs = [yaml.safe_load(path.read_text()) for path in Path("runs").glob("*/config.yaml")]
    assert [c["calibration_size"] for c in configs if c["strategy"] == "OneShot"] == [95]
