"""Convolution, pooling and resizing against onnxruntime, with random geometry."""

import itertools

import numpy as np
import pytest


def geometry(rng, spatial, dilated=True):
    taps = rng.integers(1, 4, spatial)
    found = {"kernel_shape": taps.tolist(), "strides": rng.integers(1, 4, spatial).tolist()}
    if dilated:
        found["dilations"] = rng.integers(1, 3, spatial).tolist()
    return found | {"pads": rng.integers(0, np.tile(taps, 2)).tolist()}


def with_auto_pad(rng, found):
    """onnxruntime pads automatically only without dilations."""
    mode = rng.choice(["", "", "SAME_UPPER", "SAME_LOWER", "VALID"])
    if not mode:
        return found
    strides = np.minimum(found["strides"], found["kernel_shape"]).tolist()
    return {"kernel_shape": found["kernel_shape"], "strides": strides, "auto_pad": str(mode)}


@pytest.mark.parametrize("spatial", [1, 2, 3])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_convolutions(models, rng, floats, op_type, spatial):
    for _ in range(15):
        group, channels, features = rng.integers(1, 4, 3).tolist()
        found = with_auto_pad(rng, geometry(rng, spatial))
        x = floats(2, group * channels, *rng.integers(5, 9, spatial))
        sides = (group * features, channels) if op_type == "Conv" else (group * channels, features)
        if op_type == "ConvTranspose" and "pads" in found:
            found["output_padding"] = rng.integers(0, found["strides"]).tolist()
        inputs = [x, floats(*sides, *found["kernel_shape"]), floats(group * features)]
        models.check(op_type, inputs, group=group, fed=rng.integers(1, 4), **found)


@pytest.mark.parametrize("size", [8, 9, 10, 11, 12])
def test_transposed_convolution_to_a_given_shape(models, floats, size):
    inputs = [floats(1, 2, 5, 4), floats(2, 3, 3, 3)]
    models.check("ConvTranspose", inputs, strides=[2, 2], output_shape=[size, 8])


@pytest.mark.parametrize("spatial", [1, 2, 3])
def test_pools(models, rng, floats, spatial):
    for ceil_mode, flag, _ in itertools.product([0, 1], [0, 1], range(5)):
        x = floats(2, 3, *rng.integers(5, 9, spatial))
        found = with_auto_pad(rng, geometry(rng, spatial, not (ceil_mode and flag)))
        found["ceil_mode"] = ceil_mode * ("pads" in found)
        models.check("AveragePool", [x], count_include_pad=flag, **found)
        models.check("MaxPool", [x], outputs=2, storage_order=flag, **found)
        models.check("LpPool", [x], p=2 + flag, **found)


def test_an_edge_window_counts_declared_padding_only(models):
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    found = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    (y,) = models.run(
        *models.one_node("AveragePool", [x], ceil_mode=1, count_include_pad=1, **found)
    )
    assert y[0, 0, 0, -1] == 2.0


def test_max_pool_gives_the_first_of_equal_elements(models, rng):
    x = rng.integers(-2, 0, (1, 2, 5, 7)).astype(np.float32)
    models.check("MaxPool", [x], outputs=2, kernel_shape=[3, 2], pads=[1, 1, 1, 0])


TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(models, floats, mode, transform):
    x, found = floats(1, 2, 5, 7), {"mode": mode, "coordinate_transformation_mode": transform}
    for scales in ([2, 2], [0.5, 1.75], [3, 0.25]):
        models.check("Resize", [x, None, np.float32([1, 1, *scales])], **found)
    for sizes in ([9, 3], [1, 16]):
        models.check(
            "Resize", [x, None, None, [1, 2, *sizes]], exclude_outside=int(mode == "cubic"), **found
        )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_in_old_opsets(models, floats, mode):
    x = floats(1, 2, 5, 7)
    models.check("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    models.check("Upsample", [x, np.float32([1, 1, 3, 2])], opset=9, mode=mode)
    models.check("Resize", [x, np.float32([1, 1, 0.625, 2.5])], opset=10, mode=mode)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(models, floats, mode, padding):
    for corners in (0, 1):
        inputs = [
            floats(2, 3, 5, 4),
            floats(2, 3, 6, 2).clip(-1, 1) if mode == "cubic" else floats(2, 3, 6, 2),
        ]
        models.check(
            "GridSample", inputs, fed=2, mode=mode, padding_mode=padding, align_corners=corners
        )


@pytest.mark.parametrize(("opset", "mode"), [(10, "avg"), (16, "avg"), (16, "max")])
def test_roi_align(models, floats, opset, mode):
    boxes = np.float32([[0.3, 1.2, 9.1, 7.7], [-5, -4, 3, 3], [4, 4, 4.3, 19]])
    found = {"output_height": 3, "output_width": 2, "sampling_ratio": 2, "spatial_scale": 0.7}
    models.check(
        "RoiAlign", [floats(2, 3, 7, 8), boxes, [1, 0, 1]], opset, fed=3, mode=mode, **found
    )


def test_columns_to_image(models, floats):
    found = {"strides": [2, 1], "pads": [1, 0, 0, 2], "dilations": [1, 2]}
    models.check("Col2Im", [floats(2, 12, 15), [6, 5], [3, 2]], **found)
