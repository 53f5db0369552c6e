import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import rdfml_ext as rx
from rdfml_ext.data import sample_episodes


def test_a_subset_takes_evenly_spaced_images():
    images = torch.arange(10, dtype=torch.uint8).view(10, 1, 1, 1).expand(10, 3, 2, 2)
    few = rx.ImageSet(images, [0] * 8 + [1] * 2).subset([0, 1], per_class=4)
    assert [round(255 * image.mean().item()) for image, _ in few] == [0, 2, 4, 6, 8, 9]


def test_the_automatic_split_is_64_16_and_20_percent_of_the_classes():
    splits = rx.load_dataset(rx.ImageSet(torch.rand(50, 3, 2, 2), range(50)), "auto")
    parts = [splits[part].classes for part in ("train", "val", "test")]
    assert list(map(len, parts)) == [32, 8, 10]
    assert sorted(label for part in parts for label in part) == list(range(50))


@pytest.mark.parametrize("labels", [["b", "a", "b"], [700, -3, 700]])
def test_labels_come_back_as_given(labels):
    assert [label for _, label in rx.ImageSet(torch.rand(3, 3, 4, 4), labels)] == labels


def test_tensors_arrays_and_datasets_are_alike():
    images, labels = torch.randint(256, (4, 3, 5, 5), dtype=torch.uint8), torch.tensor([3, 9, 3, 9])
    for source in [
        (images, labels),
        (images.permute(0, 2, 3, 1).numpy(), labels),
        TensorDataset(images / 255, labels),
    ]:
        data = rx.load_dataset(source).test
        assert data.classes == [3, 9]
        torch.testing.assert_close(data.load(torch.arange(4)), images / 255)


@pytest.mark.parametrize(
    ("scale", "shift", "hint"), [(255, 0, "divide by 255"), (4, -2, "normalising")]
)
def test_images_outside_the_unit_range_are_refused(scale, shift, hint):
    with pytest.raises(rx.InputError, match=hint):
        rx.ImageSet(torch.rand(2, 3, 4, 4) * scale + shift, [0, 1])


@given(
    sizes=st.lists(st.integers(5, 9), min_size=3, max_size=6),
    shots=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_an_episode_never_repeats_an_image_or_a_class(sizes, shots, seed):
    owners = torch.repeat_interleave(torch.tensor(sizes))
    tasks = sample_episodes(
        torch.arange(sum(sizes)).split(sizes), 4, 3, shots, 2, torch.Generator().manual_seed(seed)
    )
    for classes, images in zip(
        tasks.classes, torch.cat([tasks.support, tasks.query], 1), strict=True
    ):
        assert len(classes.unique()) == 3
        assert len(images.unique()) == 3 * (shots + 2)
    assert torch.equal(owners[tasks.query], tasks.classes.gather(1, tasks.query_labels))
    assert torch.equal(owners[tasks.support], tasks.classes.gather(1, tasks.support_labels))


def test_every_image_is_equally_likely_to_be_support():
    tasks = sample_episodes([torch.arange(6)], 12000, 1, 1, 3, torch.Generator().manual_seed(0))
    assert tasks.support.flatten().bincount().tolist() == pytest.approx([2000] * 6, rel=0.07)
