"""Tiny text models with random weights and a tokenizer of a few words, saved as a hub would."""

import random
from pathlib import Path

from utilities.seeding import seeded

SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]  # The padding is not 0, as in RoBERTa.
GOOD, BAD = [f"good{letter}" for letter in "abcdefgh"], [f"bad{letter}" for letter in "abcdefgh"]
WORDS = [*SPECIAL, "query", *GOOD, *BAD]
N_POSITIONS = 40


def sentences(count, seed=0):
    """Return (text, label) pairs of 3 to 20 words, most of which show the label."""
    draws, found = random.Random(seed), []
    for number in range(count):
        words = (BAD, GOOD)[number % 2] * 4 + BAD + GOOD
        found.append((" ".join(draws.choices(words, k=draws.randint(3, 20))), number % 2))
    return found


def texts(count, seed=0):
    return [text for text, _ in sentences(count, seed)]


def tokenizer(**options):
    from transformers import BertTokenizer

    return BertTokenizer({word: number for number, word in enumerate(WORDS)}, **options)


def bert(name="BertForSequenceClassification", **changes):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": N_POSITIONS}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), pad_token_id=1, initializer_range=0.2, **sizes | changes
    )
    with seeded(0):
        return getattr(transformers, name)(config).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(Path(folder).absolute())


def embedder(folder="embedder", include_prompt=True, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    modules = [
        Transformer(saved(bert("BertModel"), folder)),
        Pooling(32, include_prompt=include_prompt),
        Normalize(),
    ]
    return SentenceTransformer(modules=modules, device="cpu", **options)
