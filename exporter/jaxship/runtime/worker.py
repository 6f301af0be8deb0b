"""The process that hosts one TensorFlow, through the C API and the same loader as TF Serving.

It runs as a script and uses only the standard library, so the wheel needs neither its dependencies nor this Python.
A message is a line of JSON, followed by the byte strings whose lengths it lists under "blobs". Runs overlap,
as a server's do, so each reply repeats the "number" of its message.
"""

import contextlib
import ctypes
import json
import os
import resource
import sys
import threading
import time
import traceback
import types
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import IO, Any, NamedTuple

STRING = 7  # TF_STRING, in the C API's TF_DataType.
_STRING_BYTES = 24  # The size of a TF_TString, of which a string tensor is an array.
_INVALID_ARGUMENT = 3
_OVERLAPPING_RUNS = 256


class Port(ctypes.Structure):
    """The C API's TF_Output: one output of an operation in a graph."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class Buffer(ctypes.Structure):
    """The C API's TF_Buffer."""

    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


_P = c_void_p
# The functions that we call, without their prefix `TF_`. Each has its result's type, and then its arguments' types.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "Version": (c_char_p,),
    "NewStatus": (_P,),
    "GetCode": (c_int, _P),
    "Message": (c_char_p, _P),
    "NewGraph": (_P,),
    "DeleteGraph": (None, _P),
    "NewSessionOptions": (_P,),
    "SetConfig": (None, _P, c_char_p, c_size_t, _P),
    "DeleteSessionOptions": (None, _P),
    "LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, POINTER(c_char_p), c_int, _P, _P, _P),
    "NewSession": (_P, _P, _P, _P),
    "SessionListDevices": (_P, _P, _P),
    "DeviceListCount": (c_int, _P),
    "DeviceListType": (c_char_p, _P, c_int, _P),
    "CloseSession": (None, _P, _P),
    "DeleteSession": (None, _P, _P),
    "GraphOperationByName": (_P, _P, c_char_p),
    "SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "AllocateTensor": (_P, c_int, POINTER(c_int64), c_int, c_size_t),
    "DeleteTensor": (None, _P),
    "TensorData": (_P, _P),
    "TensorType": (c_int, _P),
    "TensorByteSize": (c_size_t, _P),
    "NumDims": (c_int, _P),
    "Dim": (c_int64, _P, c_int),
    "StringInit": (None, _P),
    "StringCopy": (None, _P, c_char_p, c_size_t),
    "StringGetDataPointer": (_P, _P),
    "StringGetSize": (c_size_t, _P),
    "LoadLibrary": (_P, c_char_p, _P),
    "GetAllOpList": (POINTER(Buffer),),
    "NewBuffer": (POINTER(Buffer),),
    "GraphVersions": (None, _P, POINTER(Buffer), _P),
}

Message = dict[str, Any]
Reply = tuple[Message, list[bytes]]
"""A message, and the byte strings that follow it."""


class _Endpoints(NamedTuple):
    """The inputs or the outputs of a run, as the three arguments that TF_SessionRun takes for them."""

    ports: Any
    tensors: Any
    length: int


class StatusError(Exception):
    """TensorFlow refused, with a status code and a message."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


def send(stream: IO[bytes], message: Message, blobs: Sequence[bytes] = ()) -> None:
    """Write one message and its byte strings."""
    header = message | {"blobs": [len(blob) for blob in blobs]}
    stream.write(json.dumps(header).encode() + b"\n")
    stream.writelines(blobs)
    stream.flush()


def receive(stream: IO[bytes]) -> Reply:
    """Read one message and its byte strings. Raises EOFError if the stream ends before they do."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message = json.loads(line)
    blobs = [stream.read(size) for size in message["blobs"]]
    if [len(blob) for blob in blobs] != message["blobs"]:
        raise EOFError
    return message, blobs


class TensorFlow:
    """TensorFlow's C API. Each public method answers the request whose "do" is its name."""

    def __init__(self, libraries: Sequence[str]) -> None:
        loaded = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in libraries]
        self._api: Any = types.SimpleNamespace()
        for name, (result_type, *argument_types) in _PROTOTYPES.items():
            function = getattr(loaded[-1], f"TF_{name}")
            function.restype = result_type
            function.argtypes = argument_types
            setattr(self._api, name, function)
        self._per_thread = threading.local()
        self._graph_by_session: dict[int, int] = {}

    def version(self, request: Message, blobs: list[bytes]) -> Reply:
        """The version of the libraries."""
        return {"version": self._api.Version().decode()}, []

    def devices(self, request: Message, blobs: list[bytes]) -> Reply:
        """The type of each device that a session gets."""
        api = self._api
        session = api.NewSession(api.NewGraph(), api.NewSessionOptions(), self._status)
        self._check()
        devices = api.SessionListDevices(session, self._status)
        count = api.DeviceListCount(devices)
        device_types = [api.DeviceListType(devices, index, self._status).decode() for index in range(count)]
        return {"types": device_types}, []

    def describe(self, request: Message, blobs: list[bytes]) -> Reply:
        """The serialized OpList and VersionDef of this build."""
        versions = self._api.NewBuffer()
        self._api.GraphVersions(self._api.NewGraph(), versions, self._status)
        buffers = (self._api.GetAllOpList().contents, versions.contents)
        return {}, [_read(buffer.data, buffer.length) for buffer in buffers]

    def load_ops(self, request: Message, blobs: list[bytes]) -> Reply:
        """Load those of the op libraries at "paths" that fit this build, and then `describe` it."""
        for path in request["paths"]:
            self._api.LoadLibrary(os.fsencode(path), self._status)
        return self.describe(request, blobs)

    def load(self, request: Message, blobs: list[bytes]) -> Reply:
        """Load the SavedModel at "path". The reply's "model" names it in later requests."""
        api = self._api
        graph = api.NewGraph()
        tags = (c_char_p * 1)(b"serve")
        config = bytes.fromhex(request.get("config", ""))
        options = api.NewSessionOptions()
        api.SetConfig(options, config, len(config), self._status)
        path = os.fsencode(request["path"])

        started = time.perf_counter()
        session = api.LoadSessionFromSavedModel(options, None, path, tags, len(tags), graph, None, self._status)
        api.DeleteSessionOptions(options)
        if not session:
            api.DeleteGraph(graph)
        self._check()
        self._graph_by_session[session] = graph
        return {"model": session, "seconds": time.perf_counter() - started}, []

    def unload(self, request: Message, blobs: list[bytes]) -> Reply:
        """Free a model."""
        session = request["model"]
        self._api.CloseSession(session, self._status)
        self._api.DeleteSession(session, self._status)
        self._api.DeleteGraph(self._graph_by_session.pop(session))
        return {}, []

    def run(self, request: Message, blobs: list[bytes]) -> Reply:
        """Feed tensors and fetch tensors, "repeat" times. Only TensorFlow's own work is timed."""
        seconds = []
        headers = []
        contents = []
        with self._fed(request, request["feeds"], iter(blobs)) as inputs, self._fetched(request) as outputs:
            for _ in range(request["repeat"]):
                seconds.append(self._run_once(request, inputs, outputs))
                self._check()
            for tensor in outputs.tensors:
                header, content = self._from_tensor(tensor)
                headers.append(header)
                contents.append(content)
        return {"outputs": headers, "seconds": seconds}, contents

    def traffic(self, request: Message, blobs: list[bytes]) -> Reply:
        """Have "clients" threads go round the "requests" for "seconds". Each answer is [index, seconds, ok]."""
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(request["clients"]) as pool:
            remaining_blobs = iter(blobs)
            inputs = [stack.enter_context(self._fed(request, feeds, remaining_blobs)) for feeds in request["requests"]]
            started = time.perf_counter()
            deadline = started + request["seconds"]
            clients = []
            for number in range(request["clients"]):
                first = number * len(inputs) // request["clients"]  # Clients do not follow in each other's tracks.
                clients.append(pool.submit(self._run_client, request, inputs, first, deadline))
            answers = []
            for client in clients:
                answers += client.result()
            return {"answers": answers, "seconds": time.perf_counter() - started}, []

    @property
    def _status(self) -> Any:
        """The calling thread's own TF_Status."""
        if not hasattr(self._per_thread, "status"):
            self._per_thread.status = self._api.NewStatus()
        return self._per_thread.status

    def _check(self) -> None:
        """Raise StatusError if this thread's last call failed."""
        code = self._api.GetCode(self._status)
        if code:
            raise StatusError(code, self._api.Message(self._status).decode(errors="replace"))

    def _run_client(
        self, request: Message, inputs: Sequence[_Endpoints], first: int, deadline: float
    ) -> list[tuple[int, float, bool]]:
        """Go round the inputs, from the `first`, until the deadline has passed."""
        answers: list[tuple[int, float, bool]] = []
        with self._fetched(request) as outputs:
            while True:
                index = (first + len(answers)) % len(inputs)
                seconds = self._run_once(request, inputs[index], outputs)
                ok = self._api.GetCode(self._status) == 0
                answers.append((index, seconds, ok))
                if time.perf_counter() > deadline:
                    return answers

    def _run_once(self, request: Message, inputs: _Endpoints, outputs: _Endpoints) -> float:
        """Run the model into `outputs`, in place of an earlier run's tensors. Returns the seconds that it took."""
        self._delete(outputs.tensors)
        encoded = bytes.fromhex(request.get("options", ""))
        options = None
        if encoded:
            options = ctypes.byref(Buffer(ctypes.cast(c_char_p(encoded), c_void_p), len(encoded)))
        status = self._status
        started = time.perf_counter()
        self._api.SessionRun(request["model"], options, *inputs, *outputs, None, 0, None, status)
        return time.perf_counter() - started

    def _fed(
        self, request: Message, feeds: list[Message], blobs: Iterator[bytes]
    ) -> contextlib.AbstractContextManager[_Endpoints]:
        """A run's inputs. Each feed takes the next of the blobs."""
        names = [feed["tensor"] for feed in feeds]
        tensors = [self._to_tensor(feed, next(blobs)) for feed in feeds]
        return self._endpoints(request["model"], names, tensors)

    def _fetched(self, request: Message) -> contextlib.AbstractContextManager[_Endpoints]:
        """Room for a run's outputs."""
        return self._endpoints(request["model"], request["fetches"], ())

    @contextlib.contextmanager
    def _endpoints(self, session: int, names: Sequence[str], tensors: Sequence[int]) -> Iterator[_Endpoints]:
        """The graph's tensors of these names. Whatever values they have when the block ends are freed."""
        held = (c_void_p * len(names))(*tensors)
        try:
            ports = [self._port(session, name) for name in names]
            yield _Endpoints((Port * len(names))(*ports), held, len(names))
        finally:
            self._delete(held)

    def _delete(self, tensors: Any) -> None:
        """Free the tensors of a C array, and leave nulls."""
        for index, tensor in enumerate(tensors):
            if tensor:
                self._api.DeleteTensor(tensor)
                tensors[index] = None

    def _port(self, session: int, tensor: str) -> Port:
        """The port of a tensor's name, such as `x:0`."""
        name, _, index = tensor.partition(":")
        index = index or "0"
        operation = self._api.GraphOperationByName(self._graph_by_session[session], name.encode())
        if not operation or not index.isdecimal():
            reason = f"the signature names tensor {tensor!r}, which the graph does not have"
            raise StatusError(_INVALID_ARGUMENT, reason)
        return Port(operation, int(index))

    def _to_tensor(self, header: Message, blob: bytes) -> Any:
        """A new TF_Tensor, which the caller must free."""
        if header["dtype"] != STRING:
            tensor = self._allocate(header, len(blob))
            if blob:
                ctypes.memmove(self._api.TensorData(tensor), blob, len(blob))
            return tensor

        lengths = header.get("lengths", ())
        tensor = self._allocate(header, _STRING_BYTES * len(lengths))
        address = self._api.TensorData(tensor)
        start = 0
        for length in lengths:
            self._api.StringInit(address)
            self._api.StringCopy(address, blob[start : start + length], length)
            address += _STRING_BYTES
            start += length
        return tensor

    def _allocate(self, header: Message, size: int) -> Any:
        rank = len(header["shape"])
        shape = (c_int64 * rank)(*header["shape"])
        return self._api.AllocateTensor(header["dtype"], shape, rank, size)

    def _from_tensor(self, tensor: int | None) -> tuple[Message, bytes]:
        """The header and the bytes of a TF_Tensor."""
        api = self._api
        shape = [api.Dim(tensor, axis) for axis in range(api.NumDims(tensor))]
        header = {"dtype": api.TensorType(tensor), "shape": shape}
        data = api.TensorData(tensor) or 0
        size = api.TensorByteSize(tensor)
        if header["dtype"] != STRING:
            return header, _read(data, size)

        addresses = range(data, data + size, _STRING_BYTES)
        items = [_read(api.StringGetDataPointer(address), api.StringGetSize(address)) for address in addresses]
        header["lengths"] = [len(item) for item in items]
        return header, b"".join(items)


def _read(address: int, size: int) -> bytes:
    """A copy of some memory. Unlike `ctypes.string_at`, it takes sizes past 2 GiB."""
    if size == 0:
        return b""
    return bytes((ctypes.c_char * size).from_address(address))


def private_stdout() -> IO[bytes]:
    """Prepare a child that runs native code, and return the stream for its replies.

    What the native code prints goes to standard error, and a crash leaves no core.
    """
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return replies


def main() -> None:
    """Load the libraries that the arguments name, and answer requests until standard input ends."""
    replies = private_stdout()
    writing = threading.Lock()
    tensorflow = TensorFlow(sys.argv[1:])
    pool = ThreadPoolExecutor(_OVERLAPPING_RUNS)

    def answer(request: Message, blobs: list[bytes]) -> None:
        try:
            reply, results = getattr(tensorflow, request["do"])(request, blobs)
        except StatusError as error:
            reply = {"code": error.code, "error": error.message}
            results = []
        except BaseException:  # In a thread it would go unseen, and leave the parent waiting.
            traceback.print_exc()
            os._exit(1)
        with writing:
            send(replies, reply | {"number": request["number"]}, results)

    while True:
        try:
            request, blobs = receive(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        if request["do"] == "run":
            pool.submit(answer, request, blobs)
        else:
            answer(request, blobs)


if __name__ == "__main__":
    main()
