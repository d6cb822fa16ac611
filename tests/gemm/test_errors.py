"""What a product's user is told when it cannot be done."""

import numpy as np
import pytest

import meshloom
from meshloom import BadInput, Gemm, Refused


def test_a_missing_precision_names_the_targets_that_have_it():
    with pytest.raises(Refused) as refusal:
        meshloom.compile(Gemm(8, 8, 8, dtype="bf16"))
    assert refusal.value.missing == ["Precision(Bf16)"]
    assert all(name in str(refusal.value) for name in ("sn40l", "sn50", "wormhole", "blackhole"))


def test_every_lacking_capability_is_listed():
    with pytest.raises(Refused) as refusal:
        meshloom.compile(Gemm(8, 8, 8, dtype="fp8"), dataflow="weight-stationary", tier={"A": "hbm"})
    assert sorted(refusal.value.missing) == ["Dataflow(WeightStationary)", "MemTier(Hbm)", "Precision(Fp8)"]


@pytest.mark.parametrize(
    ("options", "resource"),
    [
        ({"tile": 2048}, "PMU bytes"),
        ({"tile": 64, "tile_k": 4096}, "PMU bytes"),
        ({"par": 65}, "PCUs: needs 65, has 64"),
        ({"par": 61}, "PMUs"),
        ({"lanes": 17}, "lanes: needs 17, has 16"),
        ({"tier": {"A": "sram"}}, "PMUs"),
        ({"fidelity": "lofi"}, "fidelity"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_resource(options, resource):
    with pytest.raises(Refused) as refusal:
        meshloom.compile(Gemm(4096, 4096, 4096), **options)
    assert resource in refusal.value.missing[0]


@pytest.mark.parametrize("size", [0, -1, 2.5, True, 2**27])
def test_a_size_must_be_a_positive_integer_within_the_limit(size):
    with pytest.raises(BadInput, match="GEMM's n"):
        Gemm(4, size, 4)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"A": np.ones((3, 2))}, r"shape \(2, 3\)"),
        ({"a": np.ones((2, 3))}, "did you mean 'A'"),
        ({"A": np.full((2, 3), 0.5)}, "does not fit int32"),
        ({"A": np.full((2, 3), 2**31)}, "does not fit int32"),
        ({"A": np.full((2, 3), 2**20), "B": np.full((3, 4), 2**20)}, "result .* does not fit int32"),
    ],
)
def test_wrong_operands_and_overflow_are_the_users_error(args, message):
    with pytest.raises(BadInput, match=message):
        meshloom.compile(Gemm(2, 4, 3, dtype="int32")).simulate(**args)


def test_a_wider_result_holds_what_int32_cannot():
    big = meshloom.compile(Gemm(2, 4, 3, dtype="int32", out_dtype="int64"))
    assert (
        big.simulate(A=np.full((2, 3), 2**30 + 1), B=np.full((3, 4), 2**30 + 1)).outputs["C"] == 3 * (2**30 + 1) ** 2
    ).all()


def test_a_simulation_past_the_memory_limit_is_refused():
    with pytest.raises(Refused, match="simulated memory"):
        meshloom.compile(Gemm(40_000, 40_000, 64)).simulate()
