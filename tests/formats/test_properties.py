"""Whatever a format's own writer writes loads bit for bit."""

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import streamer
from streamer.formats.safetensors.header import TORCH_NAMES
from tests.formats.writers import SUMMED, WRITERS, key_for, legacy, pickled, writable
from tests.rigs.tensors import assert_identical, random_tensor

SAFETENSORS = [dtype for name in TORCH_NAMES.values() if (dtype := getattr(torch, name, None))]
TORCH = [*SAFETENSORS, torch.complex128, torch.complex32]
TENSORIZER = [dtype for dtype in TORCH if "float4" not in str(dtype)]
DTYPES = {"safetensors": SAFETENSORS, "summed": SAFETENSORS}
DTYPES |= {"tensorizer": TENSORIZER, "encrypted": TENSORIZER}

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")
few = settings(max_examples=25, suppress_health_check=list(HealthCheck))
names = st.text(min_size=1, max_size=12).filter(lambda name: name[0] != "\x1e")


@st.composite
def models(draw, dtypes):
    tensors = {}
    for seed, name in enumerate(draw(st.lists(names, min_size=1, max_size=6, unique=True))):
        dtype = draw(st.sampled_from(dtypes))
        shape = draw(st.lists(st.integers(0, 9), min_size="float4" in str(dtype), max_size=4))
        tensors[name] = random_tensor(shape, dtype, seed)
    return tensors


@few
@given(data=st.data())
def test_any_names_dtypes_and_shapes(kind, path, data):
    tensors = writable(kind, data.draw(models(DTYPES.get(kind, TORCH))))
    assume(tensors)
    WRITERS[kind](tensors, path)
    assert_identical(streamer.load(path, key=key_for(kind), verify=kind in SUMMED), tensors)


def test_every_dtype(kind, path):
    """Field case 3 among them."""
    tensors = {str(dtype): random_tensor((3, 4), dtype) for dtype in DTYPES.get(kind, TORCH)}
    assert_identical(streamer.load(WRITERS[kind](tensors, path), key=key_for(kind)), tensors)


@pytest.mark.parametrize("write", [pickled, legacy])
@few
@given(
    views=st.lists(
        st.tuples(
            st.integers(0, 50),
            st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4),
        ),
        min_size=1,
        max_size=5,
    ),
    protocol=st.integers(1, 5),
)
def test_any_views_under_any_protocol(write, path, views, protocol):
    base = torch.arange(200.0)
    tensors = {
        str(n): base.as_strided([size for size, _ in dims], [step for _, step in dims], offset)
        for n, (offset, dims) in enumerate(views)
    }
    got = streamer.load(write(tensors, path, pickle_protocol=protocol))
    assert_identical(got, tensors)
    assert len({t.untyped_storage().data_ptr() for t in got.values() if t.numel()}) <= 1
