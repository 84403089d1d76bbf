"""Enough of Modal's control plane, on loopback, for the real SDK to deploy to, call, and run its containers against.

A container is the SDK's own entry point in a local process. As on Modal, the inputs of one that dies go to a new one.
No image is built, nothing is isolated, and a volume is a local folder.
"""

import asyncio
import contextlib
import inspect
import itertools
import os
import sys
from dataclasses import dataclass, field

import psutil
from google.protobuf.empty_pb2 import Empty
from grpclib import GRPCError, Status
from grpclib.server import Server
from modal_proto import api_grpc
from modal_proto import api_pb2 as api

from tests.scorers.contract import kill

SUCCESS = api.GenericResult(status=api.GenericResult.GENERIC_STATUS_SUCCESS)


@dataclass
class Call:
    item: api.FunctionGetInputsItem
    output: asyncio.Future
    cancelled: bool = False


@dataclass
class Pool:
    """One function with one set of parameters and options."""

    definition: api.Function
    app_id: str
    parameters: bytes = b""
    options: api.FunctionOptions | None = None
    waiting: list[Call] = field(default_factory=list)
    task: asyncio.Task | None = None


@dataclass
class Container:
    pool: Pool
    process: asyncio.subprocess.Process | None = None
    taken: list[Call] = field(default_factory=list)
    stopping: bool = False


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        self.failures = []  # result statuses, each of which ends one of the next calls, unless it is None
        self.pools, self.containers, self.calls, self.images = {}, {}, {}, []
        self.commits = 0
        self.deployed = api.AppLayout()
        self._layouts, self._contents = {}, {}
        self._numbers = itertools.count(1)

    async def __aenter__(self):
        self._server = Server([self])
        await self._server.start("127.0.0.1", 0)
        url = f"http://127.0.0.1:{self._server._server.sockets[0].getsockname()[1]}"
        self._addresses = {
            "MODAL_SERVER_URL": url,
            "MODAL_STREAMS_URL": url,
            "MODAL_CONFIG_PATH": str(self.folder / "no-account.toml"),
        }
        self.variables = self._addresses | {"MODAL_TOKEN_ID": "ak-test", "MODAL_TOKEN_SECRET": "as-test"}
        return self

    async def __aexit__(self, *_):
        tasks = [pool.task for pool in self.pools.values() if pool.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._server.close()

    def preempt(self):
        for container in self.containers.values():
            if container.process and container.process.returncode is None:
                process = psutil.Process(container.process.pid)
                kill([process, *process.children(recursive=True)])

    def definition(self, name):
        return self.pools[self.deployed.function_ids[name]].definition

    def __mapping__(self):
        def handler(name):
            async def handle(_, stream):
                if not hasattr(self, name):
                    raise GRPCError(Status.UNIMPLEMENTED, name)
                reply = getattr(self, name)(await stream.recv_message())
                await stream.send_message(await reply if inspect.isawaitable(reply) else reply)

            return handle

        base = api_grpc.ModalClientBase
        return type("Servicer", (base,), {name: handler(name) for name in base.__abstractmethods__})().__mapping__()

    def _new(self, prefix):
        return f"{prefix}-{next(self._numbers)}"

    # Deploying

    def AppHeartbeat(self, request):
        return Empty()

    AppClientDisconnect = ContainerHello = TaskResult = AppHeartbeat

    def ClientHello(self, request):
        return api.ClientHelloResponse()

    def EnvironmentGetOrCreate(self, request):
        settings = api.EnvironmentSettings(image_builder_version="2025.06")
        metadata = api.EnvironmentMetadata(name="main", settings=settings)
        return api.EnvironmentGetOrCreateResponse(environment_id="en-1", metadata=metadata)

    def AppGetByDeploymentName(self, request):
        return api.AppGetByDeploymentNameResponse()

    def AppCreate(self, request):
        return api.AppCreateResponse(app_id=self._new("ap"))

    async def AppGetLogs(self, request):
        await asyncio.sleep(0.1)
        return api.TaskLogsBatch(app_done=True)

    def MountBatchedCheckExistence(self, request):
        missing = [digest for digest in request.sha256_hex_hashes if digest not in self._contents]
        return api.MountBatchedCheckExistenceResponse(missing_sha256_hex_hashes=missing)

    def MountPutFile(self, request):
        if request.HasField("data"):
            self._contents[request.sha256_hex] = request.data
        return api.MountPutFileResponse(exists=request.sha256_hex in self._contents)

    def MountGetOrCreate(self, request):
        for file in request.files:
            path = self.folder / file.filename.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._contents[file.sha256_hex])
        metadata = api.MountHandleMetadata(content_checksum_sha256_hex="0")
        return api.MountGetOrCreateResponse(mount_id=self._new("mo"), handle_metadata=metadata)

    def ImageGetOrCreate(self, request):
        self.images.append(request.image)
        return api.ImageGetOrCreateResponse(image_id=self._new("im"), result=SUCCESS)

    def ImageJoinStreaming(self, request):
        return api.ImageJoinStreamingResponse(result=SUCCESS)

    def VolumeGetOrCreate(self, request):
        return api.VolumeGetOrCreateResponse(volume_id="vo-1")

    def VolumeCommit(self, request):
        self.commits += 1
        return api.VolumeCommitResponse(skip_reload=True)

    def SecretGetOrCreate(self, request):
        return api.SecretGetOrCreateResponse(secret_id=f"st-{request.deployment_name}")

    def FunctionPrecreate(self, request):
        methods = {name: api.FunctionHandleMetadata(function_name=name) for name in request.method_definitions}
        metadata = api.FunctionHandleMetadata(method_handle_metadata=methods)
        return api.FunctionPrecreateResponse(function_id=self._new("fu"), handle_metadata=metadata)

    def FunctionCreate(self, request):
        self.pools[request.existing_function_id] = Pool(request.function, request.app_id)
        return api.FunctionCreateResponse(
            function_id=request.existing_function_id,
            function=request.function,
            function_data=_data(request.function),
            handle_metadata=_handle(request.function),
        )

    def ClassCreate(self, request):
        return api.ClassCreateResponse(class_id=self._new("cs"))

    def AppPublish(self, request):
        layout = api.AppLayout(function_ids=request.function_ids, class_ids=request.class_ids)
        for function_id in request.function_ids.values():
            definition = self.pools[function_id].definition
            layout.objects.add(object_id=function_id, function_handle_metadata=_handle(definition))
            for needed in definition.object_dependencies:
                layout.objects.add(object_id=needed.object_id)
        for class_id in request.class_ids.values():
            layout.objects.add(object_id=class_id, class_handle_metadata=api.ClassHandleMetadata())
        self._layouts[request.app_id] = layout
        if request.app_state == api.APP_STATE_DEPLOYED:
            self.deployed, self._name = layout, request.name
        return api.AppPublishResponse(url="http://127.0.0.1/")

    # Calling

    def _find(self, ids, request):
        if request.object_tag not in ids or request.app_name != self._name:
            raise GRPCError(Status.NOT_FOUND, f"no app named {request.app_name}")
        return ids[request.object_tag]

    def ClassGet(self, request):
        class_id = self._find(self.deployed.class_ids, request)
        return api.ClassGetResponse(class_id=class_id, handle_metadata=api.ClassHandleMetadata())

    def FunctionGet(self, request):
        function_id = self._find(self.deployed.function_ids, request)
        definition = self.pools[function_id].definition
        return api.FunctionGetResponse(
            function_id=function_id, function=_data(definition), handle_metadata=_handle(definition)
        )

    def FunctionBindParams(self, request):
        base, bound = self.pools[request.function_id], self._new("fu")
        self.pools[bound] = Pool(base.definition, base.app_id, request.serialized_params, request.function_options)
        return api.FunctionBindParamsResponse(bound_function_id=bound, handle_metadata=_handle(base.definition))

    def FunctionMap(self, request):
        pool, call_id = self.pools[request.function_id], self._new("fc")
        item = api.FunctionGetInputsItem(
            input_id=call_id, function_call_id=call_id, input=request.pipelined_inputs[0].input
        )
        call = self.calls[call_id] = Call(item, asyncio.get_running_loop().create_future())
        if self.failures and (status := self.failures.pop(0)):
            call.output.set_result(api.FunctionGetOutputsItem(result=api.GenericResult(status=status)))
        else:
            pool.waiting.append(call)
            pool.task = pool.task or asyncio.create_task(self._keep_a_container(request.function_id))
        accepted = api.FunctionPutInputsResponseItem(input_id=call_id)
        return api.FunctionMapResponse(function_call_id=call_id, pipelined_inputs=[accepted])

    async def FunctionGetOutputs(self, request):
        done, pending = await asyncio.wait([self.calls[request.function_call_id].output], timeout=request.timeout)
        return api.FunctionGetOutputsResponse(outputs=[d.result() for d in done], num_unfinished_inputs=len(pending))

    def FunctionCallCancel(self, request):
        self.calls[request.function_call_id].cancelled = True
        return Empty()

    # Containers

    async def FunctionGetInputs(self, request):
        pool = self.pools[request.function_id]
        container = self._latest(pool)
        while not (pool.waiting or container.stopping):
            await asyncio.sleep(0.02)
        if container.stopping:
            return api.FunctionGetInputsResponse(inputs=[api.FunctionGetInputsItem(kill_switch=True)])
        container.taken.append(pool.waiting.pop(0))
        return api.FunctionGetInputsResponse(inputs=[container.taken[-1].item])

    def FunctionPutOutputs(self, request):
        for output in request.outputs:
            item = api.FunctionGetOutputsItem(result=output.result, data_format=output.data_format)
            self.calls[output.input_id].output.set_result(item)
        return Empty()

    async def ContainerHeartbeat(self, request):
        await asyncio.sleep(0.2)
        cancelled = [name for name, call in self.calls.items() if call.cancelled and not call.output.done()]
        event = api.CancelInputEvent(input_ids=cancelled) if cancelled else None
        return api.ContainerHeartbeatResponse(cancel_input_event=event)

    def ContainerStop(self, request):
        self.containers[request.task_id].stopping = True
        return api.ContainerStopResponse()

    def _latest(self, pool):
        return [container for container in self.containers.values() if container.pool is pool][-1]

    async def _keep_a_container(self, function_id):
        pool = self.pools[function_id]
        for _ in range(5):  # Modal has no such limit, but a test must end
            while not pool.waiting:
                await asyncio.sleep(0.02)
            container = await self._run_container(function_id, pool)
            pool.waiting[:0] = [call for call in container.taken if not call.output.done()]
        for call in pool.waiting:
            failure = api.GenericResult(status=api.GenericResult.GENERIC_STATUS_TERMINATED)
            call.output.set_result(api.FunctionGetOutputsItem(result=failure))

    async def _run_container(self, function_id, pool):
        task_id = self._new("ta")
        container = self.containers[task_id] = Container(pool)
        arguments = api.ContainerArguments(
            task_id=task_id,
            function_id=function_id,
            app_id=pool.app_id,
            function_def=pool.definition,
            serialized_params=pool.parameters,
            app_layout=self._layouts[pool.app_id],
        )
        (self.folder / task_id).write_bytes(arguments.SerializeToString())
        variables = self._addresses | {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),  # or it might find another checkout than the tests do
            "HOME": str(self.folder / "root"),
            "MODAL_IS_REMOTE": "1",
            "MODAL_TASK_ID": task_id,
            "MODAL_CONTAINER_ARGUMENTS_PATH": str(self.folder / task_id),
            "KERNELBENCH_ENV_VOLUME_PATH": str(self.folder / "volume"),
        }
        container.process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "modal._container_entrypoint", env=variables, cwd=self.folder / "root"
        )
        try:
            await container.process.wait()
        finally:
            container.stopping = True
            with contextlib.suppress(ProcessLookupError):
                container.process.terminate()
            await container.process.wait()
        return container


def _data(definition):
    return api.FunctionData(ranked_functions=[api.FunctionData.RankedFunction(function=definition)])


def _handle(definition):
    shared = ("function_name", "function_type", "supported_input_formats", "supported_output_formats")

    def handle(source, **more):
        return api.FunctionHandleMetadata(**{name: getattr(source, name) for name in shared}, **more)

    methods = definition.method_definitions.items()
    return handle(
        definition,
        class_parameter_info=definition.class_parameter_info,
        method_handle_metadata={name: handle(method, is_method=True, use_method_name=name) for name, method in methods},
    )
