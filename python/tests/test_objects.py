"""Fused functions, packed operands and plans, as parts of a user's model."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close, product, random

import ulpine as up


@up.fuse
def doubled(x):
    return 2 * x


def halved(x):
    return x / 2


def test_fused_functions_are_pickled_and_copied_after_they_have_run():
    x = random(3)
    for function in (doubled, up.fuse(halved), up.tanh, up.add):
        args = (x, x) if function is up.add else (x,)
        expected = function(*args)
        assert np.array_equal(pickle.loads(pickle.dumps(function))(*args), expected)
    unnamed = up.fuse(lambda x: -x)
    assert np.array_equal(unnamed(x), copy.deepcopy(unnamed)(x))


def test_a_deep_copy_shares_packed_operands_and_plans():
    parts = [up.pack(random(3, 3)), up.IndexPlan(np.array([1, 0]), 2)]
    assert copy.deepcopy(parts) == parts


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jnp.asarray])
def test_the_operator_takes_a_packed_operand(convert):
    a, b = random(4, 3), random(3, 5)
    result = convert(a) @ up.pack(convert(b))
    assert type(result) is type(convert(a))
    assert_close(result, product(a, b))


def test_errors_name_the_function_and_the_remedy():
    with pytest.raises(TypeError, match=r"^sum\(\) got an unexpected keyword argument 'dim'"):
        up.sum(random(3), dim=0)
    with pytest.raises(TypeError, match=r"int64.*jax_enable_x64"):
        up.argmax(jnp.arange(3.0))
    assert up.fuse(lambda x: x.argmax().astype("int32"))(jnp.arange(3.0)) == 2
