import copy

import pytest
import torch

from rdfml_ext.data import pixel_cache
from rdfml_ext.data.pixel_cache import PixelCache


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(pixel_cache, "_BLOCK_BYTES", 1024)
    monkeypatch.setattr(pixel_cache, "CACHE_BYTES", 4096)
    return PixelCache()


def test_images_come_back_with_their_values_types_and_layouts(cache):
    images = [
        torch.randint(256, (5, 5, 3), dtype=torch.uint8).permute(2, 0, 1),
        torch.rand(3, 3, 3),
        torch.rand(3, 10, 10),  # larger than a block
        torch.rand(3, 2, 2).double(),
    ]
    with torch.inference_mode():
        cache.offer(0, images[0])
    for key, image in enumerate(images[1:], 1):
        cache.offer(key, image)
    for key, image in enumerate(images):
        torch.testing.assert_close(cache.get(key), image, rtol=0, atol=0, check_stride=True)
    assert copy.deepcopy(cache).get(0) is None


def test_many_images_share_a_few_allocations_and_stop_at_the_limit(cache):
    for key in range(100):
        cache.offer(key, torch.full((1, 8, 8), key, dtype=torch.uint8))
    kept = [image for key in range(100) if (image := cache.get(key)) is not None]
    assert [int(image.max()) for image in kept] == list(range(64))
    assert len({image.untyped_storage().data_ptr() for image in kept}) == 4
