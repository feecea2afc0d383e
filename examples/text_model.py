"""A Hugging Face text model, with strings as its data. It needs `pip install transformers`."""

import random
import tempfile
from pathlib import Path

import torch
from transformers import BertTokenizer, DistilBertConfig, DistilBertForSequenceClassification

import prunelab

# A tiny model and a few words stand in for real ones, which would be:
#     name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
#     model = DistilBertForSequenceClassification.from_pretrained(name)
#     tokenizer = AutoTokenizer.from_pretrained(name)
torch.manual_seed(0)
random.seed(0)
words = ["dull", "slow", "flat", "a", "the", "film", "plot", "witty", "warm", "fine"]
vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
tokenizer = BertTokenizer({word: number for number, word in enumerate(vocabulary)})
config = DistilBertConfig(vocab_size=len(vocabulary), dim=32, hidden_dim=64, n_layers=1, n_heads=2)
model = DistilBertForSequenceClassification(config)


def make_reviews(count):
    """Return (text, label) pairs. Each class draws its words from its own end of the list."""
    labels = random.choices((0, 1), k=count)
    texts = [random.choices(words[3 * label :][:7], k=random.randint(6, 12)) for label in labels]
    return list(zip(map(" ".join, texts), labels, strict=True))


def as_batch(reviews):
    texts, labels = map(list, zip(*reviews, strict=True))
    tokens = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
    return {**tokens, "labels": torch.tensor(labels)}


optimizer = torch.optim.AdamW(model.parameters(), 0.003)
for _ in range(20):
    optimizer.zero_grad()
    model(**as_batch(make_reviews(32))).loss.backward()
    optimizer.step()

# prunelab tokenizes the texts once, and puts those of similar length into one batch.
# The pattern 2:4 keeps two of every four weights in a row. Embeddings are left alone.
training, validation = make_reviews(640), make_reviews(128)
result = prunelab.prune(model, training, validation=validation, tokenizer=tokenizer, pattern="2:4")
for stage in ("trained", "final"):
    measured = result.metrics[stage]
    accuracy, sparsity = measured["val"]["accuracy"], measured["modular_sparsity"]
    print(f"{stage}: {accuracy:.1%} right with {sparsity:.0%} zeros")

# `result.model` is still a Hugging Face model, so its `save_pretrained` works too.
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "sparse.compact.safetensors")
    result.export(path)
    loaded = prunelab.load(path, model=DistilBertForSequenceClassification(config))
print(f"Loaded again, its loss is {loaded(**as_batch(validation)).loss.item():.3f}")
