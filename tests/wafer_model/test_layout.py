import numpy as np
import pytest

from wafer_model.program.layout import (
    Grid,
    Split,
    box_at,
    box_shape,
    fits_grid,
    owned_sizes,
    tile_sizes,
)
from wafer_model.program.tiles import from_tiles, tile_index, to_tiles

GRID = Grid(6, 4)
LAYOUTS = [
    (Split("y", 3, 3), Split("x", 4, 2)),
    (Split("y", 2, 4, stride=3), Split("y", 3, 2)),
    (Split("x", 4, 2, halo=2), None),
    (None, None),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_pe_finds_its_own_box_among_the_tiles(layout):
    array = np.arange(1, 36, dtype=np.float32).reshape(7, 5)
    tiles = to_tiles(array, layout)
    assert fits_grid(layout, GRID)
    for y, x in np.ndindex(GRID):
        box = box_at(array.shape, layout, x, y)
        tile = tiles[tile_index(layout, x, y)][tuple(map(slice, box_shape(box)))]
        np.testing.assert_array_equal(tile, array[box])
        assert tile_sizes(array.shape, layout, GRID)[y, x] == tile.size
    np.testing.assert_array_equal(from_tiles(tiles, array.shape, layout), array)


def test_copies_are_owned_once():
    owned = owned_sizes((7, 5), (Split("y", 3, 3, stride=2), None), GRID)
    assert owned[:, 0].tolist() == [15, 0, 15, 0, 5, 0]
    assert not owned[:, 1:].any()


def test_splits_that_leave_a_part_without_a_pe_do_not_fit():
    assert not fits_grid((Split("x", 3, 2),), GRID)
    assert not fits_grid((Split("y", 2, 1), Split("y", 2, 1)), GRID)
