import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from strategies.representation import views
from strategies.representation.views import ViewAugmentation, ViewBatches, make_views
from tests.support.quantized import split

IMAGES = torch.rand(3, 3, 40, 40, generator=torch.Generator().manual_seed(0))
IMAGES[:, :, :2] = 0.5  # grey pixels have no hue


@pytest.mark.parametrize(
    ("own", "theirs", "amounts"),
    [
        (views.brightened, reference.adjust_brightness, (0.3, 1, 1.7)),
        (views.contrasted, reference.adjust_contrast, (0.3, 1, 1.7)),
        (views.saturated, reference.adjust_saturation, (0.3, 1, 1.7)),
        (views.hue_turned, reference.adjust_hue, (-0.2, 0, 0.13)),
        (
            lambda images, deviations: views.blurred(images, deviations.flatten()),
            lambda image, deviation: reference.gaussian_blur(image, 5, deviation),
            (0.1, 0.8, 2),
        ),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_each_change_is_torchvisions_with_an_amount_for_each_image(own, theirs, amounts, channels):
    images = IMAGES[:, :channels]
    expected = torch.stack(list(map(theirs, images, amounts)))
    found = own(images, torch.tensor(amounts).view(3, 1, 1, 1))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_crop_is_torchvisions():
    boxes = torch.tensor([[10, 5, 20, 25]] * 3) / 40
    found = views.resized_crops(IMAGES, boxes, torch.tensor([False, True, False]))
    expected = reference.resized_crop(IMAGES, 5, 10, 25, 20, [40, 40])
    expected[1] = expected[1].flip(2)
    torch.testing.assert_close(found[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=1e-4, rtol=0)


def test_boxes_lie_in_the_image_and_cover_the_stated_ranges():
    left, top, width, height = views.crop_boxes(5000, np.random.default_rng(0)).T
    assert min(left.min(), top.min()) >= 0 and max((left + width).max(), (top + height).max()) <= 1
    area, aspect = width * height, width / height
    assert (area.min(), aspect.min(), aspect.max()) == pytest.approx((0.2, 3 / 4, 4 / 3), abs=0.01)
    assert area.max() > 0.95


def test_the_shares_of_grey_and_of_untouched_views():
    pixels = torch.tensor([200, 100, 50], dtype=torch.uint8).expand(4000, 4, 4, 3)
    colours = make_views(pixels, ViewAugmentation(0.4), np.random.default_rng(0), False)[:, 0, 0]
    is_grey = (colours.std(1) < 1e-3).float().mean()
    is_untouched = ((colours - pixels[:, 0, 0]).abs().amax(1) < 1e-3).float().mean()
    assert (is_grey, is_untouched) == pytest.approx((0.2, 0.2 * 0.8), abs=0.02)


def test_views_differ_repeat_and_come_in_full_batches():
    batches = ViewBatches(split(), 20, 0, "train", ViewAugmentation(0.4), n_views=2)
    first, again, second = list(batches.epoch(0)), list(batches.epoch(0, 2)), list(batches.epoch(1))
    assert [len(batch.images) for batch in first] == [40] * 4
    assert batches.images_per_epoch == 160
    assert torch.equal(first[3].images, again[1].images)
    assert not torch.equal(first[0].indices, second[0].indices)
    assert (first[0].images[::2] != first[0].images[1::2]).flatten(1).any(1).all()
