"""The server in TypeScript up to version 6, which has a protocol of its own. Later versions speak LSP."""

import os
from pathlib import Path
from typing import Any

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.features.code.language_servers.connection import Connection
from keelson_mcp.features.code.language_servers.server import Place, Problem, TextEdit
from keelson_mcp.protocol.errors import INVALID_REQUEST, RpcError
from keelson_mcp.protocol.peer import Peer, RpcRequest

_WITHOUT_CONFIG = {
    "allowJs": True,
    "allowImportingTsExtensions": True,
    "jsx": "preserve",
    "module": "esnext",
    "moduleResolution": "bundler",
    "target": "esnext",
}
"""For the files that no tsconfig.json includes, as tests often are."""


class TsServer:
    def __init__(self, connection: Connection, root: Path) -> None:
        self.title, self.warning = "tsserver", ""
        self._connection, self._root = connection, root
        self.peer = Peer(self._send, _never_asked, lambda *_: None)

    def receive(self, message: Json) -> None:
        if message["type"] == "response":
            error = None if message["success"] else {"code": INVALID_REQUEST, "message": message["message"]}
            self.peer.receive({"id": message["request_seq"], "result": message.get("body"), "error": error})

    async def start(self) -> None:
        self.title += f" {(await self._request('status', {}))['version']}"
        await self._request("compilerOptionsForInferredProjects", {"options": _WITHOUT_CONFIG})
        await self._request("configure", {"preferences": {"providePrefixAndSuffixTextForRename": True}})

    async def loaded(self) -> None:
        """It answers in order, so a request waits by itself."""

    def show(self, path: str, text: str, *, is_new: bool) -> None:
        opened = self._file(path) | {"fileContent": text, "projectRootPath": str(self._root)}
        self._send({"id": self.peer.next_id(), "method": "open", "params": opened})

    async def definitions(self, place: Place) -> list[Place]:
        return self._places(await self._request("definition", self._at(place)))

    async def implementations(self, place: Place) -> list[Place]:
        return self._places(await self._request("implementation", self._at(place)))

    async def references(self, place: Place) -> list[Place]:
        return self._places((await self._request("references", self._at(place)))["refs"])

    async def rename(self, place: Place, new_name: str) -> list[TextEdit]:
        found = await self._request("rename", self._at(place))
        if not found["info"]["canRename"]:
            raise RpcError(INVALID_REQUEST, found["info"]["localizedErrorMessage"])
        return [
            TextEdit(
                self._place(group["file"], each["start"]),
                self._place(group["file"], each["end"]),
                each.get("prefixText", "") + new_name + each.get("suffixText", ""),
            )
            for group in found["locs"]
            for each in group["locs"]
        ]

    async def errors(self, path: str) -> list[Problem]:
        return [
            Problem(each["start"]["line"], str(each["code"]), each["text"])
            for command in ("syntacticDiagnosticsSync", "semanticDiagnosticsSync")
            for each in await self._request(command, self._file(path))
            if each["category"] == "error"
        ]

    async def _request(self, command: str, arguments: Json) -> Any:
        return await self.peer.request(command, arguments)

    def _file(self, path: str) -> Json:
        return {"file": str(self._root / path)}

    def _at(self, place: Place) -> Json:
        return self._file(place.path) | {"line": place.line, "offset": place.column + 1}

    def _places(self, spans: list[Json]) -> list[Place]:
        return [self._place(span["file"], span["start"]) for span in spans]

    def _place(self, file: str, position: Json) -> Place:
        return Place(file.removeprefix(f"{self._root}{os.sep}"), position["line"], position["offset"] - 1)

    def _send(self, message: Json) -> None:
        if "id" in message:  # It cannot be told of a cancellation.
            request = {"seq": message["id"], "command": message["method"], "arguments": message["params"]}
            self._connection.write(encode(request | {"type": "request"}) + b"\n")


async def _never_asked(request: RpcRequest) -> Json:
    raise RpcError(INVALID_REQUEST, request.method)
