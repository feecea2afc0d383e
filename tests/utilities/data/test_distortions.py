import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from utilities.data.augmentation import OPERATIONS, erase, rand_augment
from utilities.seeding import generator_for


def pixels(n, channels):
    return torch.randint(
        20, 200, (n, 16, 16, channels), dtype=torch.uint8, generator=generator_for(0)
    )


@pytest.mark.parametrize("number", range(len(OPERATIONS)))
def test_each_operation_acts_and_treats_each_image_alone(number):
    images = pixels(3, 3).permute(0, 3, 1, 2).contiguous()
    images[0] //= 4
    together = OPERATIONS[number](images, 0.9)
    assert not torch.equal(together, images)
    assert torch.equal(
        together, torch.cat([OPERATIONS[number](image[None], 0.9) for image in images])
    )


def test_solarising_equals_pillows():
    image = pixels(1, 3)[0]
    found = OPERATIONS[5](image.permute(2, 0, 1)[None], 0.5)[0].permute(1, 2, 0)
    np.testing.assert_array_equal(found, ImageOps.solarize(Image.fromarray(image.numpy()), 128))


@pytest.mark.parametrize("channels", [1, 3])
def test_rand_augment_draws_for_each_image_and_leaves_its_input(channels):
    copies = pixels(1, channels).repeat(400, 1, 1, 1)
    result = rand_augment(copies, 9, np.random.default_rng(0))
    assert len(copies.unique(dim=0)) == 1
    assert len(result.unique(dim=0)) > 80
    assert 0.2 < (result == copies).flatten(1).all(1).float().mean() < 0.36  # a quarter get nothing


def test_erasing_covers_one_rectangle_of_its_share_of_the_images():
    covered = erase(torch.zeros(400, 3, 32, 32), 0.25, np.random.default_rng(0)).ne(0).all(1)
    areas = covered.sum((1, 2))
    assert torch.equal(areas, covered.any(1).sum(1) * covered.any(2).sum(1))
    assert 75 < areas.count_nonzero() < 125
    assert 0.015 * 1024 < areas[areas > 0].min() < areas.max() < 0.36 * 1024
