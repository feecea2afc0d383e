"""Batches of tokenized texts: little padding, every text once, and no copy on both sides."""

import random

import pytest
import torch

from utilities.data.splits import set_aside
from utilities.data.text_split import Text, TextSplit
from utilities.seeding import generator_for

LENGTHS = torch.randint(2, 60, (1001,), generator=generator_for("lengths")).tolist()


def split_of(lengths, **options):
    """Each text repeats its own number, from 2 on, which is also its label."""
    ids = [torch.full((length,), number) for number, length in enumerate(lengths, 2)]
    texts = [Text({"input_ids": t, "attention_mask": torch.ones_like(t)}, t[0]) for t in ids]
    return TextSplit("training", texts, batch_size=20, padding_id=1, **options)


def numbers(batches):
    return [batch.content["labels"].tolist() for batch in batches]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_training", [False, True])
def test_a_pass_has_each_text_once_with_little_padding(is_training, side):
    split = split_of(LENGTHS, padding_side=side)
    batches = list(split.training_batches(20, 3) if is_training else split.evaluation_batches(20))
    assert len(batches) == split.n_batches == 51
    assert sorted(n for batch in numbers(batches) for n in batch) == list(range(2, 1003))
    for batch in (batch.content for batch in batches):
        mask = batch["attention_mask"]
        assert mask[:, 0 if side == "right" else -1].all()
        assert mask.sum(1).tolist() == [LENGTHS[n - 2] for n in batch["labels"]]
        assert torch.equal(batch["input_ids"], torch.where(mask > 0, batch["labels"][:, None], 1))
    assert sum(batch.content["input_ids"].numel() for batch in batches) < 1.1 * sum(LENGTHS)


def test_an_epoch_follows_its_seed_and_resumes():
    split = split_of(LENGTHS)
    epoch = numbers(split.training_batches(20, 3))
    assert numbers(split.training_batches(20, 3, start=7)) == epoch[7:]
    other = {frozenset(batch) for batch in numbers(split.training_batches(20, 4))}
    assert other.isdisjoint(map(frozenset, epoch))
    widths = [LENGTHS[batch[-1] - 2] for batch in epoch[:16]]
    assert widths != sorted(widths)


def test_a_small_subset_has_all_lengths():
    split = split_of(sorted(LENGTHS))
    for batches in (split.sampled(40, 0), split.balanced_subset(40).evaluation_batches(20)):
        lengths = torch.cat([batch.content["attention_mask"].sum(1) for batch in batches])
        assert len(lengths) == 40
        assert set((lengths // 15).tolist()) == {0, 1, 2, 3}


def test_the_batch_that_is_timed_has_the_mean_length_and_some_padding():
    mask = split_of([100] * 10 + [10] * 90).first_batch.content["attention_mask"]
    assert mask.shape == (20, 19)
    assert mask.sum(1)[:2].tolist() == [19, 10]


def test_no_copy_of_a_text_that_is_set_aside_stays_behind():
    different = split_of(LENGTHS[:100]).source
    aside, rest = set_aside(TextSplit("training", different * 5), 100)
    assert (len(aside), len(rest)) == (20, 400)
    assert {int(t.label) for t in aside.source}.isdisjoint(int(t.label) for t in rest.source)


def test_splices_are_a_start_and_an_end_without_labels_and_resume():
    split = split_of(LENGTHS, spliced_share=0.75)
    batches = [batch.content for batch in split.training_batches(20, 3)]
    assert not any("labels" in batch for batch in batches)
    rows = [ids[ids > 1].tolist() for batch in batches for ids in batch["input_ids"]]
    assert sorted(row[0] for row in rows) == list(range(2, 1003))
    assert 700 < sum(row[0] != row[-1] for row in rows) < 800
    for row in rows:
        start, end = row.count(row[0]), row.count(row[-1])
        assert row[0] == row[-1] or row == [row[0]] * start + [row[-1]] * end
        assert len(row) <= max(LENGTHS)
    resumed = next(split.training_batches(20, 3, start=7)).content
    assert torch.equal(resumed["input_ids"], batches[7]["input_ids"])
    assert numbers(split.evaluation_batches(20)) == numbers(
        split_of(LENGTHS).evaluation_batches(20)
    )


def test_a_spliced_pair_keeps_its_special_tokens_and_parts():
    def pair(word, first, second):
        ids = torch.tensor([101, *[word] * first, 102, *[word] * second, 102])
        types = torch.tensor([0] * (first + 2) + [1] * (second + 1))
        return Text({"input_ids": ids, "token_type_ids": types})

    draws, seen = random.Random(0), set()
    for _ in range(200):
        text = pair(5, 3, 4).spliced(pair(6, 4, 2), 12, draws)
        ids, types = (tokens.tolist() for tokens in text.tokens.values())
        assert [token for token in ids if token > 100] == [101, 102, 102] and ids[-1] == 102
        assert types == [int(n > ids.index(102)) for n in range(len(ids))] and len(ids) <= 12
        seen.add(text.key)
    assert len(seen) > 20


def test_texts_of_one_token_stay_as_they_are():
    (batch,) = split_of([1, 1], spliced_share=1.0).training_batches(20, 0)
    assert sorted(batch.content["input_ids"].tolist()) == [[2], [3]]
