"""Ollama's routes that manage models: pull, copy and delete."""

import contextlib
import hashlib
import re
from collections.abc import AsyncGenerator
from dataclasses import replace

from aiohttp import web

from cluster.api.chunk_writer import ChunkWriter
from cluster.api.dialect import LINES, Route, post
from cluster.api.encoding import json_line
from cluster.api.exchange import CURRENT
from cluster.api.fields import Json
from cluster.api.listing import Listed, look_up
from cluster.api.node.manager import ModelManager, UnknownName
from cluster.api.ollama.bodies import CopyBody, NameBody, PullBody
from cluster.api.ollama.errors import error_body
from cluster.api.ollama.names import ollama_name, pulled_name
from cluster.control.catalog import Catalog
from cluster.control.copies import add_copy, copy_named, delete_name, reveal
from cluster.models.names import split_precision
from cluster.models.recommended import recommended
from cluster.models.spellings import LATEST, candidates_of, is_hub_address, matching
from cluster.protocol.errors import InvalidRequest, UnknownModel
from topology.state import Model

MAX_TYPED = 4096  # characters, as for `/cluster/load`

_STEP = r"\w[\w.-]{0,79}"
_NAME = re.compile(rf"({_STEP}/){{0,2}}{_STEP}(:{_STEP})?", re.ASCII)


class OllamaModels:
    def __init__(self, catalog: Catalog, manager: ModelManager) -> None:
        self._catalog = catalog
        self._manager = manager

    def routes(self) -> list[Route]:
        delete = post("/api/delete", NameBody, self._delete, "Delete a name, and a model with its last name")
        return [
            post("/api/pull", PullBody, self._pull, "Download a model, without loading it", LINES),
            post("/api/copy", CopyBody, self._copy, "Give a model a further name"),
            replace(delete, method="DELETE"),
        ]

    async def _pull(self, request: web.Request, body: PullBody) -> web.StreamResponse:
        """A bad name is refused before the first line, so it keeps its status. Hanging up stops the download."""
        name = _required(body)
        if self._catalog.is_alias(name) or self._catalog.find_adapter(name.removesuffix(LATEST)):
            self._look_up(name)
            return web.json_response({"status": "success", "model": name}, dumps=json_line)
        model = await self._add(pulled_name(self._catalog, name))
        async with contextlib.aclosing(self._progress(model)) as lines:
            if body.stream:
                return await _send_lines(request, lines)
            async for line in lines:
                last = line
        return web.json_response(last, dumps=json_line)

    async def _add(self, typed: str) -> Model:
        """Lists the model as it was typed, if that is a name of Ollama's: its clients look for it in `/api/tags`."""
        try:
            model = await self._manager.describe(typed)
        except UnknownName as error:
            raise UnknownModel(str(error), "model") from None
        is_new = self._manager.register(model)
        name, _ = split_precision(typed)
        if _NAME.fullmatch(name) and (recommended(name) or is_hub_address(name)):
            with contextlib.suppress(InvalidRequest):  # an alias or an adapter has that name
                add_copy(self._catalog, self._catalog.find(model.name), name, in_place=is_new)
        if name.lower() not in map(str.lower, model.copies):
            reveal(self._catalog, self._catalog.find(model.name))
        return model

    async def _progress(self, model: Model) -> AsyncGenerator[Json, None]:
        """With nothing to download there is one line, which serves as a whole reply too."""
        digest = hashlib.sha256(f"{model.name} {model.revision}".encode()).hexdigest()
        total = sum(file.size for file in model.files)
        async with contextlib.aclosing(self._manager.download(model)) as shares:
            has_begun = False
            async for share in shares:
                if not has_begun:
                    has_begun = True
                    yield {"status": "pulling manifest"}
                yield {
                    "status": f"pulling {digest[:12]}",
                    "digest": f"sha256:{digest}",
                    "total": total,
                    "completed": round(share * total),
                }
        await self._manager.spread()
        yield {"status": "success", "model": model.name}

    async def _copy(self, request: web.Request, body: CopyBody) -> web.Response:
        name = body.destination.removesuffix(LATEST)
        if not _NAME.fullmatch(name):
            raise InvalidRequest(
                f"destination {name[:200]!r} is invalid; write it like name, name:tag or org/name:tag, "
                "in letters, digits and _ . -",
                "destination",
            )
        if split_precision(name)[1]:
            raise InvalidRequest(
                f"destination {name!r} ends in a precision; choose another tag", "destination"
            )
        if self._catalog.find_adapter(body.source.removesuffix(LATEST)):
            raise InvalidRequest("an adapter can't be copied; load it again under another name", "source")
        add_copy(self._catalog, self._look_up(body.source).model, name)
        await self._manager.spread()
        return web.Response()

    async def _delete(self, request: web.Request, body: NameBody) -> web.Response:
        name = ollama_name(self._catalog, _required(body))
        if self._catalog.is_alias(name):
            raise InvalidRequest(f"{name} is an alias; start its node without that --alias", "model")
        if self._catalog.find_adapter(name):
            raise InvalidRequest(f"{name} is an adapter; remove it with `ringlet adapters unload`", "model")
        model = self._catalog.find(name)
        meant = matching(split_precision(name)[0], candidates_of(self._catalog.models()))
        if len(meant) > 1 and name != model.name and not copy_named(name, model):
            raise InvalidRequest(f"{name} could mean {' or '.join(meant)}", "model")
        delete_name(self._catalog, model, name)
        await self._manager.spread()
        return web.Response()

    def _look_up(self, name: str) -> Listed:
        return look_up(self._catalog, ollama_name(self._catalog, name))


def _required(body: NameBody) -> str:
    """Returns the body's model. Elsewhere an empty name is the default model, which nobody means to delete."""
    name = body.target
    if not split_precision(name.removesuffix(LATEST))[0].strip() or len(name) > MAX_TYPED or "\0" in name:
        raise InvalidRequest(f"`model` must be a name of at most {MAX_TYPED} characters", "model")
    return name


async def _send_lines(request: web.Request, lines: AsyncGenerator[Json, None]) -> web.StreamResponse:
    writer = ChunkWriter(request, LINES, {})
    await writer.start()
    try:
        async for line in lines:
            writer.add(json_line(line))
            await writer.drain()
    except ConnectionError:
        raise
    except Exception as error:
        writer.add(json_line(error_body(CURRENT.get().fail(error))))
        writer.check()
    return writer.response
