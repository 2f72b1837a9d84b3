"""The stand-ins for `pypto_pro`, `torch_npu` and `torch.npu`."""

import contextlib
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import npujax
import npujax.language as pl
from npujax.compat import LAUNCH_OPTIONS
from npujax.compat.pytest_plugin import pytest_load_initial_conftests
from npujax.compat.stand_ins import stand_ins
from tests.simt.build import ints, simt_kernel

torch = pytest.importorskip("torch")

UPSTREAM_STYLE = """
import pypto
import pypto_pro.language as pl
import pytest
import torch
from pypto_pro.runtime.platform import NpuArch, get_platform_info
from pypto_pro.runtime.tilingkey import TilingKeyField

pytestmark = pytest.mark.soc("950")


@pl.vector_function(mode="simt", max_threads=32)
def draw(counter, tickets):
    tickets[pl.simt.lane_id()] = pl.simt.atomic_add(counter, [0], 1)


@pl.jit(arch=NpuArch.DAV_3510)
def kernel(counter: pl.Tensor[[1], pl.DT_UINT32], tickets: pl.Tensor[[32], pl.DT_UINT32]):
    with pl.section_vector():
        draw[32](counter, tickets)


@pypto.options(pass_options={"any": 1})
def test_tickets():
    torch.npu.set_device("npu:0")
    assert "Ascend950" in torch.npu.get_device_name()
    stream = torch.npu.Stream()
    assert torch.npu.get_stream_limit(stream)["vector_core_num"] == get_platform_info().vector_core_num == 56
    tickets = torch.empty(32, dtype=torch.uint32, device="npu:0")
    with torch.npu.stream(stream):
        kernel[stream, 1](torch.zeros(1, dtype=torch.int32).npu(), tickets)
    stream.synchronize()
    assert tickets.cpu().tolist() != sorted(tickets.tolist()) == list(range(32))


def test_a_race():
    from pypto_pro._errors import PyptoProError

    with pytest.raises(PyptoProError, match="data-race"):
        kernel[None, 2](torch.zeros(1, dtype=torch.int32), torch.empty(32, dtype=torch.uint32))
"""


def test_pytest_runs_a_suite_written_for_the_card(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch_npu\nassert torch_npu.npu.get_soc_version() == 260")
    (tmp_path / "test_card.py").write_text(UPSTREAM_STYLE)

    def run(*flags):
        command = [sys.executable, "-m", "pytest", "--strict-markers", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "2 passed" in run("--npujax", "--npujax-target=950PR_957b", "--npujax-order-seed=1").stdout
    assert "No module named 'torch_npu'" in run().stderr


@pytest.mark.parametrize(("flag", "races_found"), [("", 1), ("_check", 2), ("_no_check", 0)])
def test_the_flags_of_pytest_choose_the_launches_to_check(flag, races_found):
    given = dict.fromkeys(f"npujax{name}" for name in ("", "_check", "_no_check"))
    given |= dict.fromkeys(f"npujax_{name}" for name in LAUNCH_OPTIONS)
    kernel = simt_kernel("out[t * step] += t", 2, out=ints(2), step=np.int64(0))
    with contextlib.ExitStack() as undo:
        config = mock.Mock(add_cleanup=undo.callback)
        config.known_args_namespace = SimpleNamespace(**given | {f"npujax{flag}": True})
        pytest_load_initial_conftests(config)
        raced = []
        for step in (0, 1, 0):
            try:
                kernel(ints(2), step)
            except npujax.Error as error:
                raced.append(error.diagnostics[0].code)
    assert raced == ["data-race"] * races_found


def test_nothing_is_patched_before_or_after():
    def is_patched():
        return [hasattr(torch, "npu"), hasattr(torch.Tensor, "npu"), "pypto_pro" in sys.modules]

    assert not any(is_patched())
    with stand_ins():
        assert all(is_patched())
    assert not any(is_patched())
    with pytest.raises(RuntimeError):
        torch.zeros(1, device="npu:0")


def test_crossing_to_or_from_the_device_copies_and_staying_does_not():
    with stand_ins():
        host = torch.zeros(4)
        device = host.to("npu:0")
        crossed = [host.npu(), host.to(torch.device("npu", 0)), host.to(device.device), host.to(device)]
        crossed += [host.to(device="npu", dtype=torch.float32), torch.as_tensor(host, device="npu")]
        back = [device.cpu(), device[1:].to("cpu"), device.to(host)]
        stayed = [device.to("npu:0"), device.npu(), device.view(torch.int32).npu(), device.to(device.device)]
        device += 1
        assert not host.any()
        host += 1
        assert not any(tensor.any() for tensor in crossed + back)
        assert all(tensor.all() for tensor in stayed)
        assert (host.npu().is_npu, (device * 2).is_npu, host.is_npu) == (True, True, False)
        assert host.npu(dtype=torch.int8).dtype == torch.int8


def test_host_code_that_is_written_for_a_card():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, slope):
            return slope * torch.full((1,), 2.0, device="npu:0")

    with stand_ins():
        host, device = torch.zeros(2), torch.ones(2, device="npu", requires_grad=True)
        Doubling.apply(device).sum().backward()
        assert device.grad.tolist() == [2, 2]
        assert (device.device.type, device.device.index) == ("npu", 0)
        moved = [host.type_as(device), host.to(str(device.device)), host.to(0)]
        assert all(tensor.is_npu and tensor.data_ptr() != host.data_ptr() for tensor in moved)
        assert torch.nn.Linear(2, 2).to("npu:0").weight.is_npu and torch.nn.Linear(2, 2).npu().bias.is_npu
        assert torch.rand(1, device="npu", generator=torch.Generator(device="npu")).is_npu
        with torch.npu.device(0), torch.device("npu:0"):
            assert torch.zeros(1).is_npu
        torch.set_default_device("npu:0")
        assert torch.zeros(1).is_npu
        torch.set_default_device("cpu")
        thread = threading.Thread(target=lambda: moved.append(torch.zeros(1, device="npu")))
        thread.start()
        thread.join()
        assert len(moved) == 4 and not torch.zeros(1).is_npu
        assert torch.npu.Event().elapsed_time(torch.npu.Event()) >= 0


def test_a_cast_to_hf8_and_back():
    with stand_ins():
        from torch_npu import hifloat8, npu_dtype_cast

        codes = npu_dtype_cast(torch.tensor([0, 1, -1.0625, 3.1, 1e6], device="npu"), hifloat8)
        assert (codes.dtype, codes.is_npu, codes[:2].tolist()) == (torch.uint8, True, [0, 0b0001_000])
        assert npu_dtype_cast(codes, torch.float32, hifloat8).tolist() == [0, 1, -1.125, 3, np.inf]


def test_streams_options_and_products_of_halves():
    with stand_ins():
        import pypto

        stream = torch.npu.Stream()
        with torch.npu.stream(stream), pypto.options(pass_options={}):
            assert torch.npu.current_stream() is stream
        assert torch.npu.current_stream() is torch.npu.default_stream()
        row = torch.tensor([[2048, 1, 1]], dtype=torch.float16).pin_memory().npu()
        product = row @ torch.ones_like(row).T
        assert (product.dtype, product.get_device(), product.item()) == (torch.float16, 0, 2050)
    assert not any(hasattr(owner, "fresh") for owner in (pl, pl.simt, pl.PipeType))
