"""How PyPTO spells the calls that the checker's hints advise."""

from npujax.memory.events import Phase, SyncKind
from npujax.memory.findings import Spellings
from npujax.targets import Pipe

_BARRIER_MODES = {SyncKind.STORE_TO_LOAD: "VST_VLD", SyncKind.STORE_TO_STORE: "VST_VST"}


def _flag_arguments(source: Pipe, target: Pipe) -> str:
    return f"(set_pipe=pl.PipeType.{source}, wait_pipe=pl.PipeType.{target}, event_id=0)"


def _phase_argument(pipe: Pipe, phase: Phase) -> str:
    enumeration = "AccPhase" if pipe is Pipe.M else "STPhase"
    return f"phase=pl.{enumeration}.{phase.name.title()}"


SPELLINGS = Spellings(
    set_flag="pl.system.sync_src",
    wait_flag="pl.system.sync_dst",
    flag_id="event_id",
    flag_arguments=_flag_arguments,
    set_cross_core="pl.system.set_cross_core",
    wait_cross_core="pl.system.wait_cross_core",
    cross_core_arguments=lambda pipe, flag_id: f"(pipe=pl.PipeType.{pipe}, event_id={flag_id})",
    pipe_argument=lambda pipe: f"pipe=pl.PipeType.{pipe}",
    flag_mode=lambda mode: f"sync_mode=pl.CrossCoreSyncMode.{mode.name}",
    pipeline="pipeline=",
    pipeline_ids="fwd_ids or bwd_ids",
    phase=_phase_argument,
    first_product="pl.matmul",
    next_product="pl.matmul_acc",
    lock="pl.system.mutex_lock",
    unlock="pl.system.mutex_unlock",
    mutex_id="mutex_id",
    auto_mutex="Auto Mutex",
    pipe_barrier=lambda pipe: f"pl.system.bar_{pipe.lower()}()",
    thread_barrier="pl.simt.syncthreads()",
    device_barrier="pl.system.sync_all",
    flush_cache="pl.system.dcci",
    store_tile="pl.store",
    pad_tile="pl.fillpad",
    reinterpret_tile="pl.reinterpret",
    register_barrier=lambda kind: f"vf.mem_bar(mode=pl.MemBarMode.{_BARRIER_MODES[kind]})",
    compact="compact=1",
)
