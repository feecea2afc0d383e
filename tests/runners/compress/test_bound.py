"""What `compress` claims, on which data, and which files it leaves alone."""

import itertools
import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

import prunelab
from runners.compress import search
from runners.compress.artifact import SOURCE, Timer
from runners.compress.trials import Candidate, History, Method
from tests.support import stored_search
from utilities.latency import Timings

SPARSE = Method(pattern="unstructured")
MILD, RUINOUS = Candidate(method=SPARSE, kept=0.5), Candidate(method=SPARSE, kept=0.002)


def classifier():
    return nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 3))


def labelled(model, n):
    """The model gets nine in ten right."""
    inputs = torch.randn(n, 8)
    return inputs, torch.where(torch.rand(n) < 0.9, model(inputs).argmax(1), 0)


def accuracy(scores, labels):
    return 100 * (scores.argmax(1) == labels).double().mean()


def report_of(model, data, **settings):
    result = prunelab.compress(model, data, **{"goal": "size", "verbose": False} | settings)
    return result.metrics["compression"]


def says(report, words):
    return words in " ".join(report["notes"])


def test_the_validation_data_has_no_say_in_what_is_tried_or_tested(script):
    model = classifier()
    train, views = labelled(model, 1000), []
    for validation in (labelled(model, 800), labelled(model, 800)):
        proposers = script(MILD, Candidate(method=SPARSE, kept=0.3), RUINOUS)
        report = report_of(model, train, validation=validation, max_drop=15)
        seen = [trial.measured.comparison for trial in proposers[-1].trials]
        views.append((seen, report["candidates"]))
    (first, old), (second, new) = views
    assert first == second and [c["drop"] for c in old] != [c["drop"] for c in new]
    assert [c["risk"] is None for c in old] == [c["risk"] is None for c in new]


@pytest.mark.parametrize("form", ["tensors", "loader", "batches"])
def test_a_candidate_is_not_retrained_on_the_samples_that_steer(script, form):
    model, met = classifier(), {True: set(), False: set()}
    train, validation = labelled(model, 200), labelled(model, 200)
    loader = DataLoader(TensorDataset(*train), 20, shuffle=True)

    def loss(module, batch):
        if any((weight == 0).any() for weight in module.parameters()):
            met[torch.is_grad_enabled()].update(batch[0][:, 0].tolist())
        return functional.cross_entropy(module(batch[0]), batch[1])

    script(Candidate(method=SPARSE, kept=0.5, n_steps=30, optimizer="adamw", rate=0.001))
    data = {"tensors": train, "loader": loader, "batches": list(loader)}[form]
    report = report_of(model, data, validation=validation, loss=loss, max_drop=30)
    assert len(met[True]) == 160 and "set_aside=40" in report["commands"][0]


def test_a_resumed_search_has_only_the_risk_that_is_left(script):
    model = classifier()
    settings = {"validation": labelled(model, 800), "max_drop": 15, "out_dir": "runs"}
    train = labelled(model, 1000)
    script(RUINOUS)
    assert report_of(model, train, time_budget=100, **settings)["candidates"][0]["risk"] == 0.025
    script(RUINOUS, MILD)
    report = report_of(model, train, time_budget=200, **settings)
    assert [c["risk"] for c in report["candidates"]] == pytest.approx([0.025, 0.05 / 6])
    assert report["is_met"]


class Predicting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = classifier()

    def forward(self, inputs):
        return self.layers(inputs)

    def predict(self, inputs):
        return self.layers(inputs).softmax(1)


def test_a_metric_that_calls_another_method_gets_the_same_margin(script):
    script(MILD)
    model = Predicting()
    train, (inputs, labels) = labelled(model, 500), labelled(model, 500)
    called, predicted = (
        report_of(model, train, metric=metric, max_drop=20)
        for metric in (
            lambda m: accuracy(m(inputs), labels),
            lambda m: accuracy(m.predict(inputs), labels),
        )
    )
    assert predicted["is_met"] and predicted["drop_interval"][1] > predicted["drop"] + 1
    assert predicted["drop_interval"] == pytest.approx(called["drop_interval"], abs=0.1)


def test_without_a_margin_the_bound_is_not_said_to_be_met(script):
    script(MILD)
    model = Predicting()
    train, (inputs, labels) = labelled(model, 500), labelled(model, 500)
    report = report_of(
        model, train, metric=lambda m: accuracy(m.layers(inputs), labels), max_drop=20
    )
    assert report["winner"] and not report["is_met"] and not report["candidates"][0]["is_met"]
    assert says(report, "no margin") and report["drop_interval"] is None


@pytest.mark.parametrize("as_metric", [False, True])
def test_sixty_samples_cannot_show_a_bound_of_one_point(script, as_metric):
    script(Candidate(method=Method(bits=8)))
    model = classifier()
    inputs, labels = labelled(model, 60)
    given = {"metric": lambda m: accuracy(m(inputs), labels)}
    given = given if as_metric else {"validation": (inputs, labels)}
    report = report_of(model, labelled(model, 300), max_drop=1, **given)
    assert not (report["winner"] or report["is_met"]) and says(report, "on 60 samples")


class Jittered(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.01 * torch.randn(8), label


@pytest.mark.parametrize("leak", ["the same", "a copied part", "augmented", "in a metric"])
def test_on_data_that_the_source_has_seen_the_bound_is_not_said_to_be_met(script, leak):
    script(MILD)
    model = classifier()
    train = inputs, labels = labelled(model, 600)
    mixed = [
        torch.cat([old[-100:], new]) for old, new in zip(train, labelled(model, 300), strict=True)
    ]
    data = Jittered(*train) if leak == "augmented" else train
    given = {
        "the same": {"validation": train},
        "a copied part": {"validation": DataLoader(TensorDataset(*mixed), 50)},
        "augmented": {"validation": DataLoader(Subset(data, range(300, 600)), 50)},
        "in a metric": {"metric": lambda m: accuracy(m(inputs), labels)},
    }[leak]
    report = report_of(model, data, max_drop=30, **given)
    assert report["winner"] and not report["is_met"] and says(report, "The bound may not hold")


def test_seen_validation_data_gives_way_to_half_of_the_test_data(script):
    script(MILD)
    model = classifier()
    train = labelled(model, 600)
    report = report_of(model, train, validation=train, test=labelled(model, 500), max_drop=30)
    assert (report["is_met"], report["holdout"], report["n_samples"]) == (True, 0.5, 250)


def test_weights_from_elsewhere_are_judged_on_half_of_the_test_set(cli, trained_once, script):
    script(MILD)
    run = trained_once("--dataset digits --n_epochs 5")["run_dir"]
    save_file(prunelab.load(run).state_dict(), "public.safetensors")
    flags = "--dataset digits --goal size --max_drop 20 --force"
    own, public = (
        cli.json(f"compress --checkpoint {source} {flags}")["compression"]
        for source in (run, "public.safetensors")
    )
    assert (own["is_met"], own["holdout"], own["n_samples"]) == (True, None, 360)
    assert (public["is_met"], public["holdout"], public["n_samples"]) == (True, 0.5, 180)


class Embedding(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 384))
        self.finish = finish

    def forward(self, inputs):
        return self.finish(self.layers(inputs))


@pytest.mark.parametrize("finish", [torch.clone, torch.relu, functional.normalize])
def test_an_embedding_without_a_metric_is_bounded_by_its_cosine(script, finish):
    script(MILD, RUINOUS)
    model, (train, validation) = Embedding(finish), torch.randn(2, 300, 8)
    result = prunelab.compress(model, train, validation=validation, goal="size", max_drop=3)
    report = result.metrics["compression"]
    cosines = functional.cosine_similarity(result.model(validation), model(validation)).detach()
    assert report["measure"] == "cosine" and "cosine" in repr(result)
    assert [c["is_met"] for c in report["candidates"]] == [True, False]
    assert 0 < report["drop"] == pytest.approx(100 * (1 - float(cosines.mean())), abs=1e-3)


@pytest.mark.drill
def test_a_text_encoders_vector_is_the_mean_of_its_tokens_without_padding(script):
    from transformers import BertConfig, BertModel

    def sentences(n):
        mask = (torch.arange(12) < torch.randint(3, 13, (n, 1))).long()
        return {"input_ids": torch.randint(1, 50, (n, 12)) * mask, "attention_mask": mask}

    def vectors(module):
        states = module(**validation).last_hidden_state.detach()
        return (states * validation["attention_mask"][..., None]).sum(1)

    script(Candidate(method=SPARSE, kept=0.3))
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = BertConfig(vocab_size=50, num_hidden_layers=1, max_position_embeddings=16, **sizes)
    model, validation = BertModel(config).eval(), sentences(100)
    result = prunelab.compress(model, sentences(200), validation=validation, goal="size")
    drop = 100 * (1 - functional.cosine_similarity(vectors(result.model), vectors(model)).mean())
    report = result.metrics["compression"]
    assert report["is_met"] and 0 < report["drop"] == pytest.approx(float(drop), abs=1e-4)


class Frames(nn.Linear):
    def forward(self, sounds):
        return {"last_hidden_state": super().forward(sounds)}


def test_an_encoder_without_a_mask_is_judged_on_each_frame(script):
    script(Candidate(method=SPARSE, kept=0.3))
    model, (train, validation) = Frames(64, 64), torch.randn(2, 100, 16, 64) + 3
    result = prunelab.compress(model, train, validation=validation, goal="size", max_drop=20)
    new, old = (m(validation)["last_hidden_state"].detach() for m in (result.model, model))
    drop = 100 * (1 - functional.cosine_similarity(new, old, dim=2).mean())
    assert 1 < result.metrics["compression"]["drop"] == pytest.approx(float(drop), abs=1e-3)


def test_the_many_scores_of_a_confident_classifier_stay_classes(script):
    script()
    model, centres = nn.Linear(64, 100, bias=False), torch.randn(100, 64)
    model.weight.data = centres
    train, validation = centres[torch.randint(100, (2, 400))] + torch.randn(2, 400, 64)
    assert report_of(model, train, validation=validation)["measure"] == "agreement"
    assert report_of(model, train, validation=validation, measure="cosine")["measure"] == "cosine"


def test_force_keeps_the_earlier_file_until_there_is_a_new_winner(script):
    model, output = classifier(), Path("small.safetensors")
    train = labelled(model, 300)
    settings = {"validation": labelled(model, 300), "max_drop": 30, "output": output, "force": True}
    output.write_text("an earlier winner")
    script(RUINOUS, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        report_of(model, train, **settings)
    assert output.read_text(errors="replace") == "an earlier winner"
    script(MILD, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        report_of(model, train, **settings)
    assert (prunelab.load(output, model=classifier())[2].weight == 0).any()


def test_only_force_replaces_a_page_that_the_search_did_not_write(script):
    script(MILD)
    model, page = classifier(), Path("small.safetensors.html")
    train, validation = labelled(model, 300), labelled(model, 300)
    settings = {"validation": validation, "max_drop": 30, "output": page.stem, "out_dir": "runs"}
    page.write_text("mine")
    report = report_of(model, train, **settings)
    assert page.read_text() == "mine" and report["page"] is None and says(report, "was kept")
    assert report_of(model, train, force=True, **settings)["page"] == str(page)
    assert report_of(model, train, **settings)["page"] == str(page) and page.read_text() != "mine"


def test_the_fast_onnx_file_has_no_weight_that_could_overflow_without_vnni(monkeypatch):
    def twice_as_fast(_timer, artifacts):
        return Timings({SOURCE: [2, 2]} | {artifact: [1, 1] for artifact in artifacts})

    monkeypatch.setattr(Timer, "timings", twice_as_fast)
    model, settings = classifier(), {"methods": "bits", "goal": "latency", "output": "a.onnx"}
    report_of(model, labelled(model, 300), validation=labelled(model, 300), max_drop=30, **settings)
    tensors = map(onnx.numpy_helper.to_array, onnx.load("a.onnx").graph.initializer)
    weights = [tensor for tensor in tensors if tensor.dtype == "int8" and tensor.ndim == 2]
    assert len(weights) == 2 and all(abs(weight.astype(int)).max() <= 64 for weight in weights)


def test_a_search_that_an_earlier_release_stored_is_found_and_can_go_on(script, monkeypatch):
    monkeypatch.setattr(search, "device_name", lambda _: stored_search.PROCESSOR)
    shutil.copytree(stored_search.STORE, "runs")
    proposers = script(MILD, RUINOUS, Candidate(method=SPARSE, kept=0.4))
    result = stored_search.call(time_budget=100)
    report = result.metrics["compression"]
    assert not proposers and (report["winner"], report["is_met"]) == ("50.4% sparse", False)
    assert result.metrics["reused"] and says(report, "An earlier prunelab made")
    assert stored_search.call(time_budget=100).metrics["compression"] == report
    report = stored_search.call(time_budget=200).metrics["compression"]
    assert len(proposers) == 2 and report["winner"] == "60.2% sparse" and not report["is_met"]


def test_a_history_is_written_under_the_keys_that_were_stored():
    (path,) = (stored_search.STORE / ".searches").iterdir()
    stored, written = json.loads(path.read_text()), History.read(path).model_dump()
    (old, *_), (new, *_) = stored["findings"], written["findings"]
    assert stored.keys() <= written.keys() and old.keys() - new.keys() == {"ends_route"}
    assert old["candidate"].pop("route").items() <= new["candidate"]["route"].items()
    assert old["candidate"].items() <= new["candidate"].items()


@pytest.mark.drill
def test_weights_from_elsewhere_on_a_folder_without_splits_get_no_claim(cli, script):
    script(MILD)
    shades = {"dark": 0, "light": 200}
    for (name, shade), number in itertools.product(shades.items(), range(150)):
        pixels = (shade + torch.randint(50, (8, 8, 3))).byte().numpy()
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    data = "--dataset folder --data_dir photos --arch Simple --num_workers 0"
    run = cli.json(f"{data} --n_epochs 2")["run_dir"]
    save_file(prunelab.load(run).state_dict(), "mine.safetensors")
    own, foreign = (
        cli.json(f"compress --checkpoint {source} {data} --goal size --max_drop 40 --force")
        for source in (run, "mine.safetensors")
    )
    assert own["compression"]["is_met"] and not foreign["compression"]["is_met"]
    assert says(foreign["compression"], "all images of this folder")


def test_a_few_bare_outputs_without_labels_get_no_claim(script):
    script(MILD)
    model, (train, validation) = classifier(), torch.randn(2, 500, 8)
    with_labels = labelled(model, 500)
    report = report_of(model, train, validation=validation, max_drop=20)
    assert report["winner"] and not report["is_met"] and says(report, "class scores")
    assert report_of(model, with_labels, validation=validation, max_drop=20)["is_met"]


def test_the_rate_of_a_retraining_is_not_chosen_on_the_validation_data(script):
    script(Candidate(method=SPARSE, kept=0.3, n_steps=30, optimizer="adamw"))
    model = classifier()
    train, views = labelled(model, 500), []
    for validation in (labelled(model, 400), labelled(model, 400)):
        result = prunelab.compress(model, train, validation=validation, goal="size", max_drop=30)
        trials = result.metrics["phases"][0]["rate_search"]["trials"]
        views.append((trials, result.metrics["weights_sha256"]))
    assert views[0] == views[1] and len(views[0][0]) > 2


def test_a_loss_for_labelled_batches_is_not_given_the_unlabelled_ones_that_steer(script):
    def loss(module, batch):
        inputs, labels = batch
        return functional.cross_entropy(module(inputs), labels)

    script(MILD)
    model = classifier()
    settings = {"validation": labelled(model, 400), "loss": loss, "max_drop": 30}
    assert report_of(model, torch.randn(500, 8), **settings)["is_met"]
