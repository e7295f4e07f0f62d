from unittest import mock

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from rlmetrics.comm import _frames
from rlmetrics.testing import run_ranks


@given(st.lists(st.integers(0, 300) | st.integers(8100, 8200), min_size=1, max_size=3))
@example([0, 200_000])
def test_payloads_of_any_size_arrive_in_frames_of_powers_of_two(lengths):
    payloads = [np.random.default_rng(length).bytes(length) for length in lengths]

    def rank(comm):
        def gather(frame):
            assert len(frame) in (8192, 16384, 32768)
            return np.stack(comm.allgather(frame))

        return _frames.allgather_framed(gather, payloads[comm.rank])

    with mock.patch.object(_frames, "_LARGEST_FRAME", 32768):
        assert run_ranks(rank, len(lengths)) == [payloads] * len(lengths)
