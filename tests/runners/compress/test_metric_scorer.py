import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score
from torch import nn

from runners.compress.metric_scorer import MetricScorer


class Shifted(nn.Module):
    def __init__(self, shifts):
        super().__init__()
        self.shifts = nn.Parameter(shifts)

    def forward(self, rows):
        return {"values": self.shifts[rows]}


def test_a_mean_over_samples_gets_the_error_of_a_paired_t_test_and_a_wider_limit():
    old, new = torch.randn(20), torch.randn(20)

    def metric(model):
        return torch.cat([model(rows)["values"] for rows in torch.arange(20).split(7)]).mean()

    source = Shifted(old)
    comparison = MetricScorer(metric, source).compare(Shifted(new))
    test = stats.ttest_rel(old, new)
    assert comparison.drop / comparison.spread.error == pytest.approx(test.statistic, rel=1e-4)
    assert comparison.limit(0.025) > test.confidence_interval(0.95).high
    assert "forward" not in vars(source)


def test_outputs_without_rows_take_turns_by_call():
    old, new = torch.randn(20), torch.randn(20)
    scorer = MetricScorer(
        lambda model: sum(model(n)["values"] for n in range(20)) / 20, Shifted(old)
    )
    assert scorer.compare(Shifted(new)).spread.error == pytest.approx(
        stats.sem(old - new), rel=1e-4
    )


def test_calls_that_depend_on_earlier_outputs_give_no_margin():
    def n_until_negative(model):
        return next(n for n in range(3) if model(n)["values"] < 0)

    scorer = MetricScorer(n_until_negative, Shifted(torch.tensor([1.0, 1, -1])))
    comparison = scorer.compare(Shifted(torch.tensor([1.0, -1, -1])))
    assert (comparison.drop, comparison.spread) == (1, None)


class Scores(Shifted):
    def forward(self, rows):
        return self.shifts[rows]


@pytest.mark.parametrize(("sign", "offset", "unit"), [(1, 0, 1), (1, 0, 100), (-1, 1, 1)])
@pytest.mark.parametrize("n_lost", [0, 3])
def test_an_accuracy_gets_at_least_the_exact_binomial_limit(sign, offset, unit, n_lost):
    """As a share, in percent, and as an error with a minus sign, on a rare second class."""
    labels = (torch.arange(200) < 4).long()
    right = nn.functional.one_hot(labels).float() - 0.5
    wrong = torch.where((torch.arange(200) >= 200 - n_lost)[:, None], -right, right)

    def metric(model):
        accuracy = (model(torch.arange(200)).argmax(1) == labels).double().mean()
        return unit * sign * (offset + sign * accuracy)

    limit = MetricScorer(metric, Scores(right)).compare(Scores(wrong)).limit(0.025) / unit
    exact = stats.binomtest(n_lost, 200).proportion_ci(0.95).high
    assert exact <= limit < 1.25 * exact


def test_a_metric_that_also_reads_the_weights_gets_no_margin():
    old, new = map(Scores, torch.randn(2, 30))
    scorer = MetricScorer(lambda model: model(torch.arange(30)).mean() - model.shifts.std(), old)
    assert scorer.compare(new).spread is None


def test_samples_that_a_metric_passes_twice_count_once():
    rows = torch.arange(30)
    scorer = MetricScorer(lambda model: (model(rows) + model(rows)).mean(), Scores(torch.randn(30)))
    assert scorer.source.n_samples == 30


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("classes", [[1], [0, 1]])
def test_a_recall_has_the_margin_of_its_rare_class(classes, is_sorted):
    """No loss among 20 samples leaves room for a loss of 17% on that class."""
    labels = ((torch.arange(2000) if is_sorted else torch.randperm(2000)) < 20).long()

    def mean_recall(model):
        answers = model(torch.arange(2000)).argmax(1)
        return sum((answers[labels == n] == n).double().mean() for n in classes) / len(classes)

    model = Scores(nn.functional.one_hot(labels).float() - 0.5)
    exact = stats.binomtest(0, 20).proportion_ci(0.95).high / len(classes)
    assert exact <= MetricScorer(mean_recall, model).compare(model).limit(0.025) < 1.5 * exact


def test_a_correlation_over_pairs_stays_near_the_bootstraps_error_although_the_vectors_drift():
    """As after pruning, similar vectors move alike, so their cosine changes little."""
    generator, n_pairs, width = torch.Generator().manual_seed(0), 1000, 256
    first, unrelated = torch.randn(2, n_pairs, width, generator=generator)
    likeness, disagreement = torch.rand(2, n_pairs, generator=generator)
    old = torch.cat([first, unrelated.lerp(first, likeness[:, None])])
    new = old + old @ torch.randn(width, width, generator=generator) / 28
    order = torch.randperm(2 * n_pairs, generator=generator)

    def correlation(vectors, pairs=slice(None)):
        similarities = torch.cosine_similarity(*vectors.chunk(2))
        return stats.spearmanr(similarities[pairs], (likeness + disagreement / 2)[pairs]).statistic

    scorer = MetricScorer(lambda model: correlation(model(order)[order.argsort()]), Scores(old))
    resamples = torch.randint(n_pairs, (100, n_pairs), generator=generator)
    error = stats.tstd([correlation(old, pairs) - correlation(new, pairs) for pairs in resamples])
    assert 0.8 < scorer.compare(Scores(new)).spread.error / error < 2.2


def test_labels_that_are_floats_get_a_margin_although_their_means_are_no_labels():
    labels = (torch.arange(100) % 2).float()
    wrong = torch.where(torch.arange(100) < 5, 1 - labels, labels)
    scorer = MetricScorer(lambda model: f1_score(labels, model(torch.arange(100))), Scores(labels))
    comparison = scorer.compare(Scores(wrong))
    assert comparison.limit(0.025) > 1.5 * comparison.drop > 0


def test_errors_beside_all_vectors_count_only_for_a_metric_that_reads_the_values():
    vectors = torch.cat([torch.randn(400, 8), torch.zeros(400, 500)], 1)
    beside = torch.cat([torch.zeros(400, 8), torch.randn(400, 500) / 25], 1)
    model, rows = Shifted(vectors), torch.arange(400)

    def of_products(model):
        return -(model(rows)["values"][1:] * model(rows)["values"][:-1]).sum(1).square().mean()

    by_products = MetricScorer(of_products, model).distance
    by_values = MetricScorer(lambda model: model(rows)["values"].exp().mean(), model).distance
    assert by_values([vectors], [vectors + beside]) == pytest.approx(500 / 25**2 / 16, rel=0.1)
    assert by_products([vectors], [vectors + beside]) < 1e-4
    blurred = vectors.lerp(vectors.roll(1, 0), 0.1)
    assert by_products([vectors], [blurred]) == pytest.approx(0.1**2, rel=0.4)
