import torch
from torch import nn

from models.structure.inputs import InputRecord, ModelInputs, example_image


def test_example_images_suit_the_model_and_leave_the_random_stream_alone():
    model = nn.Conv2d(3, 2, 1).double()
    before = torch.get_rng_state()
    (images,) = example_image(model, (3, 4, 4), 2).tensors
    assert (images.shape, images.dtype) == ((2, 3, 4, 4), torch.float64)
    assert (images[0] == 1).all() and images[1].std() > 0.5
    assert torch.equal(torch.get_rng_state(), before)


def test_images_keep_their_size_and_need_no_record():
    model, inputs = nn.Conv2d(3, 2, 1), ModelInputs.noise((3, 4, 4))
    assert (inputs.with_free_axes(model).free, InputRecord.of(inputs)) == ((), None)
    own = ModelInputs(inputs.arguments, inputs.batch_axes)
    assert [extent for extent, _ in own.with_free_axes(model).free] == [(2, 4), (3, 4)]
    assert InputRecord.of(own).tensors[0].shape == (1, 3, 4, 4)
