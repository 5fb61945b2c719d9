"""The two renderers, and the library of pictures."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from refine3d.harness.storage import cache_dir
from refine3d.renders import builtin, library, scene
from tests.stand_in_model import sphere

BALL = F.normalize(sphere(1, 2048) / sphere(1, 2048).amax(1, keepdim=True), dim=2)


def cone_on_a_stick():
    height, angle = torch.rand(2, 1024, generator=torch.Generator().manual_seed(0))
    radius = torch.where(height > 0.5, 1 - height, 0.02)
    return torch.stack([radius * (angle * 6.283).cos(), 2 * height - 1, radius * (angle * 6.283).sin()], 1)[None]


def covered(picture):
    return (torch.as_tensor(np.array(picture)) / 255 - scene.BACKGROUND).abs() > 0.02


def test_a_ball_is_as_large_as_table_1s_camera_sees_it_and_lit_from_the_upper_right():
    picture = builtin.render(BALL[0], 0)
    radius = 224 * 35 / 32 * 0.74 / (1.8**2 - 0.74**2) ** 0.5
    assert ((picture - 0.5).abs() > 0.02).sum() == pytest.approx(
        np.pi * radius**2, rel=0.08
    )  # a skin is one voxel thick
    assert picture[0, 0] == 0.5 and picture[60, 150] > 0.9 > 0.6 > picture[180, 60]


def test_up_is_up_and_a_thin_part_has_no_gaps():
    widths = (builtin.render(cone_on_a_stick()[0], 3) - 0.5).abs().gt(0.02).sum(1)
    assert widths[100] > 5 * widths[150] and (widths[30:200] > 0).all()


@pytest.mark.parametrize("camera", [1, 5])
def test_skipping_empty_space_changes_no_pixel(camera):
    cloud = torch.cat([cone_on_a_stick()[0], sphere(1, 40)[0]])  # with specks, which are the easiest to miss
    with mock.patch.object(builtin, "grown", lambda grid, _: torch.ones_like(grid)):
        every_step = builtin.render(cloud, camera)
    torch.testing.assert_close(builtin.render(cloud, camera), every_step, atol=1e-4, rtol=0)


def test_pictures_are_cached_by_the_cloud():
    cloud = sphere(1, 256, seed=7)
    with mock.patch.object(builtin, "render", wraps=builtin.render) as render:
        first, again = library.renders_of(cloud, 2), library.renders_of(cloud, 1)
        assert render.call_count == 2 and first[0] == again[0] != first[1]
        entry = cache_dir() / "renders" / library.name_of(cloud[0], library.cameras_of(cloud[0], 1)[0], "builtin")
        entry.write_bytes(entry.read_bytes()[:-20])
        assert library.renders_of(cloud, 1) == again and render.call_count == 3
        cloud[0, 9, 0] += 1e-4
        library.renders_of(cloud, 1)
        assert render.call_count == 4
    assert sorted(library.cameras_of(cloud[0], 12)) == list(range(12))


@pytest.mark.skipif(not shutil.which("blender"), reason="needs Blender")
def test_blender_shows_what_the_built_in_renderer_shows():
    ours, theirs = (library.renders_of(cone_on_a_stick(), 1, name)[0] for name in ("builtin", "blender"))
    ours, theirs = covered(ours), covered(theirs.resize(ours.size))
    assert (ours & theirs).sum() > 0.7 * (ours | theirs).sum()


def test_specks_too_faint_to_see_give_the_background():
    with mock.patch.object(builtin, "LEVEL", 2):
        assert (builtin.render(sphere(1, 32)[0], 0) == scene.BACKGROUND).all()
