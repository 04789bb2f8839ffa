"""Reads the files of a rib's language for one refresh of the index, a batch in each call."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future

from keelson_mcp.code.languages.workers import Workers
from keelson_mcp.contract.grammar import TaggedFile
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.index import extract
from keelson_mcp.features.code.index.extract import ParseResult
from keelson_mcp.features.code.rib_languages import RibLanguage

_DIED = ("server_exited", "timeout")
"""The refusals that one file may be the cause of. Trying again is slow, so it waits for a change."""
_MOST_DEATHS = 2
"""One refresh gives up on a rib that dies on this many files in a row."""
_MAX_REASON = 300


class RibReader:
    def __init__(self, language: RibLanguage, workers: Workers) -> None:
        self.language, self._workers = language, workers
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._deaths = 0
        self._given_up: ParseResult | None = None

    def submit(self, files: list[tuple[str, bytes]]) -> Future[list[ParseResult | Refusal]]:
        """For the index's thread."""
        return asyncio.run_coroutine_threadsafe(self._read(files), self._loop)

    async def _read(self, files: list[tuple[str, bytes]]) -> list[ParseResult | Refusal]:
        sources = await asyncio.to_thread(lambda: [extract.source_of(data) for _, data in files])
        texts = [source for source in sources if isinstance(source, str)]
        async with self._turn:  # A rib parses one batch at a time, and waiting must not count as its time.
            tagged = await self._tagged(texts) if texts else []
        read = iter(tagged)
        found = [next(read) if isinstance(source, str) else source for source in sources]
        calls = [
            (data, each) for (_, data), each in zip(files, found, strict=True) if isinstance(each, TaggedFile)
        ]
        built = iter(await self._workers.each(extract.read_tagged, calls))
        return [next(built) if isinstance(each, TaggedFile) else each for each in found]

    async def _tagged(self, texts: list[str]) -> Sequence[TaggedFile | ParseResult]:
        if self._given_up:
            return [self._given_up] * len(texts)
        try:
            files = await self.language.tagged(texts)
        except Refusal as refusal:
            died = refusal.code in _DIED
            if died and len(texts) > 1:
                return [found for text in texts for found in await self._tagged([text])]
            cause = refusal.message.partition("\n")[0][:_MAX_REASON]
            failure = ParseResult(
                None, skipped=f"The rib {self.language.rib.id} failed. {cause}", retry=not died
            )
            self._deaths += 1
            if not died or self._deaths >= _MOST_DEATHS:
                # The rest are not at fault, but a rib that hangs would hold up every later question too.
                self._given_up = failure._replace(retry=refusal.code != "timeout")
            return [failure] * len(texts)
        self._deaths = 0
        return files
