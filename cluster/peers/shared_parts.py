"""Sends the bulk of a job once for all the jobs that share it: a prompt, an image, biases or a grammar.

The entry node opens a `Share` call with the part, and the head answers with a handle that jobs then name. The
head holds the part for exactly as long as that call stays open, so it has no cache to bound.

Protobuf merges messages that are written one after another. So a job's message is put together from bytes that
were made once for each part. They hold its handle or, for a head that lacks `Share`, the part itself.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import grpc

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import decode, encode, encode_biases
from cluster.peers.transport import MAX_MESSAGE_BYTES
from cluster.protocol.errors import Interrupted, InvalidRequest
from cluster.protocol.images import ImageFile
from cluster.protocol.job import Biases, Job
from topology.state import PlanId

# A smaller part, of a few kB, goes with each job, which spares a round trip.
LEAST_TOKENS = 1024
LEAST_BIASES = 256
LEAST_GRAMMAR_CHARACTERS = 4096
LINGER_SECONDS = 1  # after a job's end, since the request's next job may only then begin

Part = tuple[int, ...] | Biases | ImageFile | str


class _Upload:
    """One part, from the first job that needs it until the last has ended."""

    def __init__(self, part: Part, send: Callable[["_Upload"], Coroutine[Any, Any, bytes]]) -> None:
        self.part = part
        self.jobs = 0
        self.call: Any = None  # the `Share` call, if the head has that method
        self.piece = asyncio.create_task(send(self))  # what stands for the part in a `Generation`

    def failed(self) -> bool:
        """Says whether the part never arrived, or the head has let go of it."""
        if not self.piece.done():
            return False
        return bool(self.piece.cancelled() or self.piece.exception() or (self.call and self.call.done()))

    def close(self) -> None:
        if not self.failed():
            self.piece.cancel()
            if self.call:
                self.call.cancel()


class PartSender:
    """An entry node's end, for one head."""

    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._head_shares = True  # until it says otherwise
        self._uploads: dict[Part, _Upload] = {}
        self._thread = ThreadPoolExecutor(1, "encode-jobs")

    @contextlib.asynccontextmanager
    async def generation(self, plan: PlanId, job: Job) -> AsyncIterator[bytes]:
        """Yields the job as a serialized `Generation`. The head holds its parts until the block ends."""
        parts, rest = _split(job)
        uploads = [self._acquire(part) for part in parts]
        try:
            pieces = [await asyncio.shield(upload.piece) for upload in uploads]
            pieces.append(pb.Generation(plan=plan, job=encode(rest, pb.Job)).SerializeToString())
            _check_size(sum(map(len, pieces)))
            yield b"".join(pieces)
        finally:
            for upload in uploads:
                linger = LINGER_SECONDS if upload.piece.done() else 0
                asyncio.get_running_loop().call_later(linger, self._release, upload)

    def _acquire(self, part: Part) -> _Upload:
        upload = self._uploads.get(part)
        if upload is None or upload.failed():
            upload = _Upload(part, self._send)
            self._uploads[part] = upload
        upload.jobs += 1
        return upload

    def _release(self, upload: _Upload) -> None:
        upload.jobs -= 1
        if not upload.jobs:
            upload.close()
            if self._uploads.get(upload.part) is upload:
                del self._uploads[upload.part]

    async def _send(self, upload: _Upload) -> bytes:
        message = await asyncio.get_running_loop().run_in_executor(self._thread, _encode_part, upload.part)
        if self._head_shares:
            upload.call = self._stub.Share(message)
            try:
                answer = await upload.call.read()
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                    raise
                self._head_shares = False
                upload.call = None
            else:
                if answer is grpc.aio.EOF:
                    raise Interrupted("the head did not take a part of the job")
                return pb.Generation(shared=[answer.handle]).SerializeToString()
        return pb.Generation(job=message).SerializeToString()


class PartHolder:
    """The head's end. Its jobs share one decoded copy of each part."""

    def __init__(self) -> None:
        self._parts: dict[str, Job] = {}  # by handle
        self._thread = ThreadPoolExecutor(1, "decode-jobs")

    @contextlib.asynccontextmanager
    async def holding(self, message: pb.Job) -> AsyncIterator[str]:
        """Holds the part until the block ends, and yields its handle."""
        handle = secrets.token_hex(8)
        self._parts[handle] = await self._decode(message)
        try:
            yield handle
        finally:
            del self._parts[handle]

    async def job(self, generation: pb.Generation) -> Job:
        """Puts a job together again. Raises Interrupted if the call that shared one of its parts has ended."""
        job = await self._decode(generation.job)
        for handle in generation.shared:
            part = self._parts.get(handle)
            if part is None:
                raise Interrupted("the head no longer holds a part of the job")
            job = replace(
                job,
                tokens=part.tokens + job.tokens,
                image_files=part.image_files + job.image_files,
                grammar=part.grammar or job.grammar,
                sampling=replace(job.sampling, biases=part.sampling.biases or job.sampling.biases),
            )
        return job

    async def _decode(self, message: pb.Job) -> Job:
        if len(message.tokens) < LEAST_TOKENS and len(message.sampling.biases) < LEAST_BIASES:
            return decode(message, Job)
        return await asyncio.get_running_loop().run_in_executor(self._thread, decode, message, Job)


def _split(job: Job) -> tuple[list[Part], Job]:
    """Returns the job's large parts, and the job without them. A resumed job shares only its prompt."""
    parts: list[Part] = [*job.image_files]
    job = replace(job, image_files=())
    prompt_length = len(job.tokens) - job.answered
    if prompt_length >= LEAST_TOKENS:
        parts.append(job.tokens[:prompt_length])
        job = replace(job, tokens=job.tokens[prompt_length:])
    if len(job.sampling.biases) >= LEAST_BIASES:
        parts.append(job.sampling.biases)
        job = replace(job, sampling=replace(job.sampling, biases=Biases()))
    if len(job.grammar) >= LEAST_GRAMMAR_CHARACTERS:
        parts.append(job.grammar)
        job = replace(job, grammar="")
    return parts, job


def _encode_part(part: Part) -> pb.Job:
    """Returns a job that has only this part."""
    if isinstance(part, Biases):
        message = pb.Job(sampling=pb.Sampling(biases=encode_biases(part)))
    elif isinstance(part, ImageFile):
        message = pb.Job(image_files=[encode(part, pb.ImageFile)])
    elif isinstance(part, str):
        message = pb.Job(grammar=part)
    else:
        message = pb.Job(tokens=part)
    _check_size(message.ByteSize())
    return message


def _check_size(size: int) -> None:
    """gRPC's own refusal has the status of a head that is busy."""
    if size > MAX_MESSAGE_BYTES:
        raise InvalidRequest(
            f"the prompt, `logit_bias` and grammar take over {MAX_MESSAGE_BYTES >> 20} MiB, "
            "which is more than one node can send to another"
        )
