"""`torch.npu.NPUGraph`, streams, events and the profiler."""

import pytest

from npujax.compat.stand_ins import stand_ins
from tests.simt.build import floats, refusal, simt_kernel

torch = pytest.importorskip("torch")

ADD = simt_kernel("out[t] += x[t]", 4, x=floats(4), out=floats(4))


@pytest.fixture(autouse=True)
def _stand_ins():
    with stand_ins():
        yield


def test_a_replay_runs_launches_and_torch_calls_on_the_present_contents():
    x = torch.ones(4, device="npu")
    total = torch.full((4,), 100.0, device="npu")
    host = torch.zeros(1)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        assert torch.npu.is_current_stream_capturing()
        host += 1
        out = torch.zeros(4, device="npu")
        ADD[torch.npu.current_stream(), 1](2 * x, out)
        total[1:] += out.view(2, 2).t_().flatten()[1:]
        total[0] = out.sum()
    assert total.tolist() == [100] * 4
    expected = [100.0] * 4
    for a, b, c, d in ([1, 2, 3, 4], [50, 60, 70, 80]):
        x.copy_(torch.tensor([a, b, c, d]))
        graph.replay()
        expected = [2 * (a + b + c + d), expected[1] + 2 * c, expected[2] + 2 * b, expected[3] + 2 * d]
        assert total.tolist() == expected
    assert host.item() == 1


def test_a_captured_launch_waits_for_the_replay():
    x = torch.ones(4, device="npu")
    out = torch.zeros(4, device="npu")
    graph = torch.npu.NPUGraph()
    graph.capture_begin()
    ADD(x, out=out)
    graph.capture_end()
    assert not out.any()
    graph.replay()
    graph.replay()
    assert out.tolist() == [2] * 4
    graph.reset()
    assert "no finished capture" in refusal(graph.replay).message


@pytest.mark.parametrize("use", ["x[0].item()", "x.tolist()", "x.cpu()", "bool(x[0])", "x.numpy()", "str(x)"])
def test_what_would_be_stale_is_refused(use):
    x = torch.ones(4, device="npu")
    graph = torch.npu.NPUGraph()

    def capture():
        with torch.npu.graph(graph):
            x.zero_()
            eval(use, {"x": x})

    assert refusal(capture).code == "unsupported"
    assert x.all() and refusal(graph.replay).code == "usage"


def test_a_shape_that_depends_on_contents_is_refused_once_it_changes():
    x = torch.ones(4, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.nonzero()
    x[0] = 0
    assert "nonzero, whose shape" in refusal(graph.replay).message


def test_work_under_a_profiler_and_on_a_stream_runs_and_leaves_no_file(tmp_path):
    from pypto_pro.runtime.platform import get_platform_info
    from torch_npu import profiler

    out = torch.zeros(4, device="npu")
    stream = torch.npu.Stream()
    start = stream.record_event()
    with profiler.profile(
        activities=[profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=1),
        on_trace_ready=profiler.tensorboard_trace_handler(tmp_path),
        experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
    ) as profile:
        stream.wait_event(start)
        ADD[stream.npu_stream, 1](out + 3, out)
        profile.step()
    assert out.tolist() == [3] * 4 and not list(tmp_path.iterdir())
    assert start.elapsed_time(stream.record_event()) > 0
    info = get_platform_info()
    assert (info.core_num, info.cube_core_num, info.vector_core_num) == (32, 32, 64)
