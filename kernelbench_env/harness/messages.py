"""What a runner is told, what it answers, and the channel that carries both.

Orders come from the trusted side and are pickled. Replies are JSON of bounded size, and are validated.
"""

import select
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from kernelbench_env.compiler.request import BuildRequest
from kernelbench_env.verdict import Hotspot, Precision, Protocol, Record, Sizes

MAX_REPLY_BYTES = 4 << 20
MAX_OUTPUTS = 256
MAX_FORM_CHARS = 1 << 14
MAX_STEPS = 2048
MAX_EXAMINED_CHARS = 1 << 16
WARM_UP_CALLS = 2  # of each workload, before any call is timed
COMPILED_ARCHIVE = "compiled.zip"
PROBE_SOURCE = "".join(Path(__file__).with_name(name).read_text() for name in ("probe.cpp", "launches.cpp"))
Watch = Literal["time", "trace", "values", "profile"]  # what is found out about a call: see `Tracer.call`


class TensorSpec(Record):
    shape: tuple[int, ...] = Field(max_length=32)
    strides: tuple[int, ...] = Field(max_length=32)
    dtype: str = Field(max_length=32)


@dataclass(frozen=True)
class Slot:
    """A tensor's place in a shared buffer."""

    spec: TensorSpec
    offset: int
    requires_grad: bool = False


@dataclass(frozen=True)
class Extension:
    """A finished build."""

    key: str
    path: str
    module_name: str
    imports: frozenset[str]
    # Set when a runner on the device asked for it, as its n-th build: a name made from the clock changes the key.
    position: int | None = None
    digest: str = ""  # of the library as it was built
    handicap: str = ""  # a sentence, if its flags make it slow
    files: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # its sources, if a tool is to name their lines
    library: bytes = field(default=b"", repr=False)  # for a judge, which cannot read the path


@dataclass(frozen=True)
class ConstantWeight:
    """A parameter or buffer of the reference that starts as one value throughout."""

    name: str
    shape: tuple[int, ...]
    value: float


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    fingerprint: int  # the same for any order of the same values


@dataclass(frozen=True)
class Blueprint:
    """How to build a model, for those workloads that give its constructor the same arguments."""

    sizes: Sizes
    seed: int
    constants: tuple[ConstantWeight, ...] = ()
    checkpoint_seed: int | None = None  # of a reference whose `state_dict` it then loads
    trained: tuple[Weight, ...] | None = None  # the parameters whose gradients a call gives, if it gives any


@dataclass(frozen=True)
class Start:
    """Two descriptors come with the order: the probe's, and one to print to."""

    device: Literal["cuda", "cpu"]
    protocol: Protocol
    precision: Precision
    probe: str
    warm: bool = False  # load cuBLAS and cuDNN too


@dataclass(frozen=True)
class Attach:
    """A CUDA IPC handle, or None for host memory, whose descriptor comes with the order."""

    handle: bytes | None
    size: int
    allowance_bytes: int


@dataclass(frozen=True)
class Place:
    """Files for the runner's folder, by name. A judge cannot reach that folder."""

    files: dict[str, bytes]


@dataclass(frozen=True)
class Load:
    problem_source: str
    extensions: tuple[Extension, ...]
    blueprints: tuple[Blueprint, ...] = ()
    compiled: bytes = b""


@dataclass(frozen=True)
class Target:
    """The GPU that a scout compiles for, and how a submission is called there."""

    capability: str
    protocol: Protocol
    precision: Precision
    gradients: bool = False


@dataclass(frozen=True)
class Scout:
    """Import the submission away from the device, to learn what it wants built."""

    load: Load
    target: Target | None  # None for the CPU


@dataclass(frozen=True)
class DryRun:
    """After Scout, with a target: call the submission on tensors without data."""

    seconds: float  # that it may go without compiling


@dataclass(frozen=True)
class Call:
    """Before Load, this rehearses the harness alone."""

    inputs: list[Any]  # a Slot stands for each tensor
    outputs: tuple[Slot, ...]
    seed: int
    kind: Watch = "time"
    serial: bool = False  # of the profile
    workload: int = 0
    model: int = 0  # a place among the blueprints


@dataclass(frozen=True)
class Weigh:
    """Asks whether a model holds these weights of the reference's."""

    model: int
    weights: tuple[Weight, ...]


@dataclass(frozen=True)
class Examine:
    """Call one model at one workload, in a new process under a tool."""

    load: Load
    sizes: Sizes
    protocol: Protocol
    precision: Precision
    command: tuple[str, ...] = ()
    seconds: float = 0.0


@dataclass(frozen=True)
class Quiet:
    """The answer to a note of `tuning`, for which the runner waits."""


class Work(Record):
    """What one traced call did."""

    arithmetic: int = Field(ge=0, le=10**30, description="Operations done by torch.")
    contractions: int = Field(ge=0, le=10**30, description="Those of them in matrix products and convolutions.")
    moved: int = Field(ge=0, le=10**30, description="Elements copied by torch.")
    new_values: bool = Field(description="Values that torch did not make were looked for in the output, and found.")
    unseen: str = Field("", max_length=200, description="A route to a library's arithmetic that cannot be traced.")


Count = Annotated[int, Field(ge=0, le=10**30)]
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]


class Step(Record):
    """The calls of one of torch's operators at one size. Those that cost nothing, such as fills, have no name."""

    name: str = Field(max_length=80)
    called_as: str = Field(max_length=80, description="The outermost operator, which is the one that the model wrote.")
    products: Count = Field(0, description="Operations of one call in matrix products and convolutions.")
    elementwise: Count = Field(0, description="Its other operations.")
    moved: Count = Field(0, description="Elements that it copies.")
    element_bytes: int = Field(0, ge=0, le=16, description="Of its first floating-point input.")
    opaque: bool = Field(False, description="The counts may leave out most of what it does.")
    idle_between: tuple[Count, Count] | None = Field(
        None, description="For a bias that a norm cancels: the sizes of its convolution and of that norm."
    )
    calls: int = Field(1, ge=1, le=10**9)
    ms: Milliseconds = Field(0, description="Of all its calls.")

    @property
    def is_bias(self) -> bool:
        """A convolution's, which it adds in a pass of its own."""
        return self.name == "add" and "conv" in self.called_as and self.elementwise > 0

    @property
    def size(self) -> tuple[str, int]:
        """The count that decides its time."""
        kind = "products" if self.products else "elementwise" if self.elementwise else "moved"
        return kind, max(1, getattr(self, kind))


class OwnKernel(Record):
    """One launch of a kernel of the submission's, by the driver's record."""

    name: str = Field(max_length=80)
    ms: Milliseconds
    blocks: Count
    threads: int = Field(ge=1, le=1 << 16, description="Of a block, as is its shared memory.")
    shared_bytes: Count
    registers: Count = Field(description="Of a thread, as is its local memory.")
    local_bytes: Count


class Profile(Record):
    """Where one call's time on the device went."""

    steps: tuple[Step, ...] = Field(max_length=MAX_STEPS)
    own_ms: Milliseconds = 0
    vendor_ms: Milliseconds = Field(0, description="In a library's kernels, under none of torch's operators.")
    replayed_ms: Milliseconds = Field(
        0, description="In steps that a CUDA graph replayed, which have no `ms` of their own."
    )
    kernels: Count = Field(0, description="Launches on a GPU, whoever's they are.")
    has_graphs: bool = Field(False, description="A CUDA graph was replayed, whoever's kernels it holds.")
    hotspots: tuple[Hotspot, ...] = Field((), max_length=8)
    costliest: OwnKernel | None = None

    @property
    def total_ms(self) -> float:
        return self.own_ms + self.vendor_ms + self.replayed_ms + sum(step.ms for step in self.steps)


class Ready(Record):
    type: Literal["ready"] = "ready"
    layers: tuple[str, ...] = ()


class Note(Record):
    """Sent in the middle of an order, so that the judge knows it even if the runner then dies."""

    type: Literal["note"] = "note"
    event: Literal["launched", "compiling", "compiled", "tuning"]


class Called(Record):
    type: Literal["called"] = "called"
    ms: Milliseconds
    outputs: tuple[TensorSpec, ...]
    form: str = Field("", max_length=MAX_FORM_CHARS)
    work: Work | None = None
    profile: Profile | None = None


class Weighed(Record):
    type: Literal["weighed"] = "weighed"
    lacks: str = Field(max_length=200, description="The first weight whose values no tensor of the model holds.")
    loadable: bool = Field(description="`load_state_dict` would change something.")


class Examined(Record):
    type: Literal["examined"] = "examined"
    output: str = Field("", max_length=MAX_EXAMINED_CHARS)
    trouble: str = Field("", max_length=200, description="Why the tool did not see the call through.")


class NeedsBuild(Record):
    type: Literal["build"] = "build"
    request: BuildRequest
    position: int = Field(ge=0)
    guessed: bool = False  # a scout's guess may have gone into its source


class Failed(Record):
    type: Literal["failed"] = "failed"
    status: Literal["no_code", "compile_error", "runtime_error", "wrong", "cheated"]
    message: str
    intact: bool = Field(True, description="The submission's file is still there.")
    short_of_memory: bool = False


Order = Start | Attach | Place | Load | Scout | DryRun | Call | Weigh | Examine | Quiet
Reply = Ready | Note | Called | Weighed | Examined | NeedsBuild | Failed
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="type")])


HEADER = struct.Struct("!I")


class Interrupted(Exception):
    """Whoever asked for the work no longer wants it."""


class OversizedFrame(Exception):
    pass


def frame(payload: bytes) -> bytes:
    return HEADER.pack(len(payload)) + payload


def wait(sockets: Sequence[socket.socket], deadline: float | None, interrupt: socket.socket | None) -> None:
    """Until one is readable. Raises TimeoutError past `deadline`, or Interrupted once `interrupt` is readable."""
    poller = select.poll()
    for sock in filter(None, (*sockets, interrupt)):
        poller.register(sock, select.POLLIN)
    ready = dict(poller.poll(None if deadline is None else max(0.0, deadline - time.monotonic()) * 1000))
    if interrupt is not None and interrupt.fileno() in ready:
        raise Interrupted
    if not ready:
        raise TimeoutError


class Channel:
    """Length-prefixed frames over a Unix socket, with deadlines and a size limit."""

    def __init__(self, sock: socket.socket, max_bytes: int) -> None:
        self.socket = sock
        self._max_bytes = max_bytes
        self._pending = bytearray()
        self.descriptors: list[int] = []

    def send(self, payload: bytes, descriptors: Sequence[int] = ()) -> None:
        data = frame(payload)
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def receive(
        self, deadline: float | None = None, interrupt: socket.socket | None = None, max_descriptors: int = 0
    ) -> bytes:
        """Raises EOFError, TimeoutError past `deadline`, or Interrupted once `interrupt` is readable."""
        while (frame := self._take()) is None:
            wait([self.socket], deadline, interrupt)
            try:
                data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, max_descriptors)
            except ConnectionError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            self._pending += data
            self.descriptors += descriptors
        return frame

    @property
    def has_frame(self) -> bool:
        """Whether one has been read from the socket already."""
        pending = self._pending
        return len(pending) >= HEADER.size and len(pending) >= HEADER.size + HEADER.unpack_from(pending)[0]

    def _take(self) -> bytes | None:
        if len(self._pending) < HEADER.size:
            return None
        (size,) = HEADER.unpack_from(self._pending)
        if size > self._max_bytes:
            raise OversizedFrame
        if not self.has_frame:
            return None
        frame = bytes(self._pending[HEADER.size : HEADER.size + size])
        del self._pending[: HEADER.size + size]
        return frame
