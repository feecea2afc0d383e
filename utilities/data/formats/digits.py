"""The 8 x 8 handwritten digits that ship inside scikit-learn (Alpaydin and Kaynak, UCI)."""

import numpy as np
import torch

from utilities.data.raw import RawData, RawSplit


def read_digits() -> RawData:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    labels = digits.target.astype(np.int64)
    # This copy has no official test set, so a fixed fifth is held out.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).numpy()
    train, test = np.split(order, [len(order) * 4 // 5])
    return RawData(RawSplit(pixels[train], labels[train]), RawSplit(pixels[test], labels[test]))
