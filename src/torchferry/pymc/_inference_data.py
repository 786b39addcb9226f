"""Draws in the form that pm.sample returns, which depends on the version of ArviZ."""

from collections.abc import Mapping
from typing import Any

import arviz
import pymc as pm
from numpy.typing import NDArray
from pymc.backends.arviz import (
    coords_and_dims_for_inferencedata,
    find_constants,
    find_observations,
)


def inference_data(model: pm.Model, posterior: Mapping[str, NDArray[Any]]) -> Any:
    """An InferenceData, or from ArviZ 1 a DataTree, with the model's data, dims and coords."""
    coords, dims = coords_and_dims_for_inferencedata(model)
    groups = {
        "posterior": posterior,
        "observed_data": find_observations(model),
        "constant_data": find_constants(model),
    }
    present: dict[str, Any] = {name: group for name, group in groups.items() if group}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**present, coords=coords, dims=dims)
    return arviz.from_dict(present, coords=coords, dims=dims)
