"""Preprocessing for other numbers of channels than three."""

import numpy as np
import pytest

from jaxops import nn


def test_one_channel_is_the_luma():
    red = np.broadcast_to(np.uint8([255, 0, 0]), (9, 12, 3))
    x = nn.Preprocess(4, mean=0, std=0.5, channels=1)(red)
    np.testing.assert_allclose(x, np.full((4, 4, 1), 0.299 / 0.5), atol=1 / 255)


def test_four_channels_are_normalized_but_not_read():
    preprocess = nn.Preprocess(4, mean=(0, 0, 0, 1), std=1, channels=4)
    assert preprocess.normalize(np.full((2, 4), 255)).tolist() == [[1, 1, 1, 0]] * 2
    with pytest.raises(ValueError, match="an image has 1 or 3 channels, got channels=4"):
        preprocess(np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(ValueError, match="mean must be one number, or one for each of 4 channels"):
        nn.Preprocess(channels=4)
