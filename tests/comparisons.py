"""Assertions that tests in several folders share."""

import numpy as np


def assert_matches(estimator, expected):
    """An estimator's variables are within 1e-4 of each expected tensor's scale."""
    assert expected
    for name, value in expected.items():
        error = np.abs(estimator.get_variable_value(name) - np.asarray(value)).max()
        assert error <= 1e-4 * np.abs(value).max(), name
