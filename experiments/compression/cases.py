"""The models on which `compress` meets plain int8, each with data that chooses nothing."""

import csv
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import prunelab
from experiments.common import data_folder
from runners.compress.score import validation_and_test
from runners.deploy.evaluation import named_or_hub, task_for
from runners.resolve.precedence import resolve_settings
from strategies.settings import EvaluateSettings
from utilities.calls import Arguments
from utilities.data.splits import Split

HOLDOUT = 0.5
N_TIMED = 8  # batches of text, spread evenly from short to long


@dataclass(frozen=True)
class Case:
    model: nn.Module  # as the rivals export it
    compress: Callable[..., object]  # which takes further settings
    # An iterable is read once, after the search, and so takes no memory during it.
    calibration: Iterable[Arguments]  # the rivals'
    timed: list[Arguments]
    test: Iterable[Arguments]
    score: Callable[[Tensor], float]  # of the outputs on `test`, in points


def resnet56(data_dir: Path) -> Case:
    """This model was trained on the validation split, so half of the test set takes its place."""
    flags: dict[str, Any] = {
        "dataset": "cifar10",
        "data_dir": str(data_dir),
        "arch": "ResNet56",
        "checkpoint": str(data_dir / "checkpoints/resnet56-4bfd9763.th"),
        "mean": "[0.485,0.456,0.406]",
        "std": "[0.229,0.224,0.225]",
    }
    source = named_or_hub(flags)
    task = task_for(resolve_settings(EvaluateSettings, flags, source), source, False)
    _, split = validation_and_test(task, HOLDOUT)
    assert isinstance(split, Split)
    test = list(split.evaluation_batches(100))

    def compress(**settings: Any) -> None:
        given = flags | settings | {"holdout": HOLDOUT, "max_drop": 1, "speed_batch_size": 16}
        if prunelab.launch(["compress", *(f"--{key}={value}" for key, value in given.items())]):
            raise SystemExit(1)

    calibration = task.data.train.balanced_subset(304, 0).evaluation_batches(16)
    return Case(
        source.model(task).eval(),
        compress,
        [Arguments((batch.images.contiguous(),)) for batch in calibration],
        [Arguments((test[0].images[:16],))],
        [Arguments((batch.images,)) for batch in test],
        partial(_accuracy, torch.cat([batch.targets for batch in test])),
    )


def on_photos(name: str, data_dir: Path) -> Case:
    """The search fits on `photos`, and chooses on the even images of `imagenet-sample`."""
    model = timm.create_model(name, pretrained=True).eval()
    return _image_case(model, timm.data.resolve_model_data_config(model), data_dir)


def vit(data_dir: Path) -> Case:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return _image_case(model.eval(), {"mean": [0.5] * 3, "std": [0.5] * 3}, data_dir)


def _image_case(model: nn.Module, preprocessing: dict[str, Any], data_dir: Path) -> Case:
    plain = timm.data.create_transform(**preprocessing)
    cropped = timm.data.create_transform(**preprocessing, is_training=True, color_jitter=0)
    images = ImageFolder(data_folder(data_dir, "imagenet-sample"), plain)
    photos = _Unlabelled(data_folder(data_dir, "photos"), plain)
    train = _Unlabelled(photos.root, cropped)
    validation, test = (Subset(images, range(first, len(images), 2)) for first in (0, 1))
    calibration: Iterable[Tensor] = DataLoader(Subset(photos, range(0, len(photos), 4)), 10)
    return Case(
        model,
        partial(prunelab.compress, model, train, validation=validation, max_drop=3),
        (Arguments((batch,)) for batch in calibration),
        [Arguments((photos[0][None],))],
        (Arguments((batch,)) for batch, _ in DataLoader(test, 20)),
        partial(_accuracy, torch.tensor(images.targets[1::2])),
    )


class _Unlabelled(ImageFolder):  # type: ignore[misc]
    def __getitem__(self, index: int) -> Tensor:
        return super().__getitem__(index)[0]


def whisper(data_dir: Path) -> Case:
    """The encoder hears SST-2's sentences as `espeak-ng` speaks them, which has to be installed."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    name = "openai/whisper-tiny"
    model = WhisperModel.from_pretrained(name).encoder.eval()
    extractor, texts = WhisperFeatureExtractor.from_pretrained(name), _sst2(data_dir, "train")

    def heard(number: int) -> Tensor:
        speech = " ".join(text for text, _ in texts[5 * number : 5 * number + 5])
        voice = f"en+{'mf'[number % 2]}{number % 5 + 1}"
        with tempfile.NamedTemporaryFile() as file:
            command = ["espeak-ng", "-v", voice, "-w", file.name]
            subprocess.run(command, input=speech.encode(), check=True)
            rate, samples = wavfile.read(file.name)
        samples = resample_poly(samples / 2**15, extractor.sampling_rate, rate)
        found = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return found.input_features[0]

    train, validation, test = torch.stack([*map(heard, range(260))]).split([180, 50, 30])

    @torch.no_grad()
    def score(states: Tensor) -> float:
        original = torch.cat([model(clip)[0] for clip in test.split(1)])
        return 100 * float(functional.cosine_similarity(states, original, dim=2).mean())

    return Case(
        model,
        partial(prunelab.compress, model, train, validation=validation, max_drop=3),
        [Arguments((batch,)) for batch in train[:16].split(2)],
        [Arguments((train[:1],))],
        [Arguments((clip,)) for clip in test.split(1)],
        score,
    )


def distilbert(data_dir: Path) -> Case:
    """The model has seen SST-2's `train`. The search chooses on `test`, and `dev` is reported."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    train, validation, test = (_sst2(data_dir, part) for part in ("train", "test", "dev"))
    # The model ignores token types, and PyTorch's exporter fails on an input that it does not name.
    untyped = partial(tokenizer, return_token_type_ids=False)
    texts, scored = [text for text, _ in train], _tokenized(untyped, [t for t, _ in test], 1)
    return Case(
        model,
        partial(
            prunelab.compress, model, texts, validation=validation, tokenizer=tokenizer, max_drop=2
        ),
        _tokenized(untyped, texts[:300], 2),
        _spread(scored),
        scored,
        partial(_accuracy, torch.tensor([label for _, label in test])),
    )


def minilm(bounds_cosine: bool, data_dir: Path) -> Case:
    """The search fits on the sentences of STS-B's `train`, less those of the pairs that choose. A
    bound of one point on a correlation needs two thirds of them.
    """
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    train, test = _stsb(data_dir, "train"), _stsb(data_dir, "dev")
    chosen = [] if bounds_cosine else [pair for n, pair in enumerate(train) if n % 3]
    unseen = {text for pair in chosen + test for text in pair[:2]}
    texts = sorted({text for pair in train for text in pair[:2]} - unseen)

    def metric(model: Any) -> float:
        return _spearman(chosen, model.encode(_sentences(chosen), convert_to_tensor=True))

    # `encode` sorts its texts by length too.
    sentences = _sentences(test)
    order = torch.tensor([len(text) for text in sentences]).argsort()
    scored = _tokenized(embedder.tokenizer, [sentences[n] for n in order], 32)
    model = _Pooled(cast(nn.Module, embedder[0].auto_model)).eval()

    @torch.no_grad()
    def score(vectors: Tensor) -> float:
        if not bounds_cosine:
            return _spearman(test, vectors[order.argsort()])
        original = torch.cat([batch(model) for batch in scored])
        return 100 * float(functional.cosine_similarity(vectors, original).mean())

    bound = {"max_drop": 3} if bounds_cosine else {"max_drop": 1, "metric": metric}
    compress = partial(prunelab.compress, embedder, texts, speed_batch_size=32, **bound)
    calibration = _tokenized(embedder.tokenizer, texts[::20], 8)
    return Case(model, compress, calibration, _spread(scored), scored, score)


def cross_encoder(data_dir: Path) -> Case:
    """The bound is one point of the scores' rank correlation with STS-B's ratings."""
    from sentence_transformers import CrossEncoder

    ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").eval()
    train, test = _stsb(data_dir, "train"), _stsb(data_dir, "dev")
    chosen, pairs = train[::3], [pair[:2] for n, pair in enumerate(train) if n % 3]

    def metric(model: Any) -> float:
        return _correlation(chosen, model.predict([pair[:2] for pair in chosen]))

    scored = _tokenized(ranker.tokenizer, [pair[:2] for pair in test], 1)
    return Case(
        ranker.model,
        partial(prunelab.compress, ranker, pairs, metric=metric, max_drop=1),
        _tokenized(ranker.tokenizer, pairs[:300], 2),
        _spread(scored),
        scored,
        lambda scores: _correlation(test, scores.flatten()),
    )


class _Pooled(nn.Module):
    """This is the embedder as one would export it: the normalised mean of the tokens' states."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, token_type_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids, attention_mask, token_type_ids)[0]
        return functional.normalize((states * attention_mask[..., None]).sum(1))


def _sst2(data_dir: Path, part: str) -> list[tuple[str, int]]:
    lines = (data_folder(data_dir, "text/sst2") / f"{part}.tsv").read_text("utf-8").splitlines()
    return [(text, int(label)) for text, label in (line.split("\t") for line in lines)]


def _stsb(data_dir: Path, part: str) -> list[tuple[str, str, float]]:
    path = data_folder(data_dir, "text/stsb") / f"stsb-en-{part}.csv"
    with path.open(encoding="utf-8") as file:
        return [(first, second, float(rating)) for first, second, rating in csv.reader(file)]


def _sentences(pairs: list[tuple[str, str, float]]) -> list[str]:
    return [pair[0] for pair in pairs] + [pair[1] for pair in pairs]


def _tokenized(tokenizer: Any, texts: list[Any], size: int) -> list[Arguments]:
    batches = (texts[start : start + size] for start in range(0, len(texts), size))
    return [Arguments((), dict(tokenizer(b, padding=True, return_tensors="pt"))) for b in batches]


def _spread(batches: list[Arguments]) -> list[Arguments]:
    step = len(batches) // N_TIMED
    return sorted(batches, key=lambda batch: batch.tensors[0].numel())[step // 2 :: step][:N_TIMED]


def _accuracy(labels: Tensor, logits: Tensor) -> float:
    return 100 * float((logits.argmax(1) == labels).float().mean())


def _spearman(pairs: list[tuple[str, str, float]], vectors: Tensor) -> float:
    first, second = vectors.chunk(2)
    return _correlation(pairs, functional.cosine_similarity(first, second))


def _correlation(pairs: list[tuple[str, str, float]], scores: Any) -> float:
    return 100 * float(spearmanr(scores, [rating for *_, rating in pairs]).statistic)


CASES: dict[str, Callable[[Path], Case]] = {
    "distilbert": distilbert,
    "minilm_spearman": partial(minilm, False),
    "minilm_cosine": partial(minilm, True),
    "resnet56": resnet56,
    "resnet18": partial(on_photos, "resnet18.a1_in1k"),
    "vit": vit,
    "cross_encoder": cross_encoder,
    "whisper": whisper,
}
