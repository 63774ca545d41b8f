"""The reader of PTX refuses what it does not know, and its counts are right."""

import pytest
from simulator import ptx

import pymask as pm

pytestmark = pytest.mark.toolchain


@pytest.fixture
def run(ptx_simulator):
    """Runs some PTX in place of the kernel of a small mask, and returns the counts for a warp."""

    def run(body):
        for address, kernel in ptx_simulator.ptx_kernels.items():
            parameters = f".param .b8 all[{kernel.parameter_bytes}]"
            ptx_simulator.define(address, ptx.Kernel(f".entry k({parameters})\n{{\n{body}\nret;\n}}"))
        pm.causal().to_dense(1, 16)
        return ptx_simulator.controls.longest_warp

    yield run
    for address, kernel in ptx_simulator.ptx_kernels.items():
        ptx_simulator.define(address, kernel)


@pytest.mark.parametrize(
    "statement",
    [
        "sad.u32 %r1, %r1, %r1, %r1;",
        "add.f32 %r1, %r1, %r1;",
        "add.cc.u32 %r1, %r1, 1;",
        "mov.u32 %r1, %clock;",
    ],
)
def test_what_is_not_known_is_refused(run, statement):
    with pytest.raises(ptx.UnsupportedPtx, match="unknown op"):
        run(statement)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.param.u32 %r1, [all+2];", "misaligned"),
        ("ld.shared.u32 %r1, [shared_words+49152];", "out of range"),
        ("st.shared.u8 [%tid.x], 1; ld.shared.u8 %r1, [shared_words];", "a race"),
        ("setp.eq.u32 %p1, %laneid, 3; @%p1 bra END; bar.warp.sync -1; END:", "diverged"),
    ],
)
def test_what_a_gpu_forbids_fails_the_launch(run, body, message):
    with pytest.raises(RuntimeError, match=message):
        run(body)


def test_a_wide_operation_counts_as_its_machine_code(run):
    assert run("div.u64 %rd1, %rd1, %rd2; add.s64 %rd1, %rd1, 1; add.s32 %r1, %r1, 1;") == 91 + 2 + 1 + 1


def test_lanes_that_part_pay_for_both_sides_and_meet_again(run):
    """The side that jumps lies after the meeting place in the text."""
    body = """
        setp.lt.u32 %p1, %laneid, 5; @%p1 bra ASIDE; mov.u32 %r1, 1;
        MEET: bar.warp.sync -1; ret;
        ASIDE: mov.u32 %r1, 2; bra.uni MEET;
    """
    assert run(body) == 2 + 1 + 2 + 2


def test_a_loop_costs_what_its_slowest_lane_needs(run):
    body = "mov.u32 %r1, 0; AGAIN: add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, %laneid; @%p1 bra AGAIN;"
    assert run(body) == 1 + 31 * 3 + 1
