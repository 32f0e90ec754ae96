"""This module records the SDK's compaction: its request, and a replacement that spares what others wrote meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from agents import ModelResponse, OpenAIResponsesCompactionSession, Session
from agents.memory.session import _CompactionSnapshot
from agents.usage import Usage, _response_usage_to_usage
from openai.types.responses import CompactedResponse

from eventsink.events import new_uuid
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import as_item
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.openai_agents.context import StoredItem, copies, without_lone_outputs
from eventsink.runtimes.openai_agents.raw import billed_fields
from eventsink.runtimes.openai_agents.requests import AgentsRequest
from eventsink.runtimes.openai_agents.runs import AgentsRuns
from eventsink.session.recent import WHOLE


class AgentsCompaction:
    """This remembers what the SDK has read in order to compact it, so that its result replaces no more than that."""

    def __init__(self, runs: AgentsRuns) -> None:
        self._runs = runs
        self._stored: list[StoredItem] | None = None
        self._reply_uuids: list[str] = []

    async def read(self, limit: int | None) -> tuple[list[Json], bool]:
        """Return the context's last items, and whether they are all of it."""
        stored = await self._runs.context.last(WHOLE if limit is None else limit + 1)
        is_whole = limit is None or len(stored) <= limit
        self._stored, self._reply_uuids = stored if is_whole else stored[1:], []
        return copies([item for _, item in without_lone_outputs(self._stored)]), is_whole

    async def snapshot(self, limit: int) -> _CompactionSnapshot:
        items, is_whole = await self.read(limit)
        stored = self._stored or []

        async def replace_from(start: int, replacement: list[Any]) -> bool:
            first = without_lone_outputs(stored)[start] if start or not is_whole else stored[0]
            self._stored = stored[next(at for at, each in enumerate(stored) if each is first) :]
            return await self.replace(replacement)

        return _CompactionSnapshot(items, is_whole, replace_from)  # type: ignore[arg-type]

    async def request(self, client: Callable[[], Any], arguments: Json) -> Any:
        """Send a compaction request, and record it as any other."""
        runs, recorder, stored = self._runs, self._recorder(), self._stored
        settings = {name: value for name, value in arguments.items() if name not in ("model", "input")}
        request = AgentsRequest(None, None, arguments["model"], None, runs.settings.provider, settings=settings)

        def start(step: Step) -> None:
            if stored and (engine := step.internals.engine) and not engine.find(stored[0][0].uuid):
                raise recorder.internals.deletion_error()
            request.start(step, runs.context.sent(step, None, arguments["input"]) if "input" in arguments else None)

        await recorder.step_async(start)
        try:
            if served := runs.settings.serve(request):
                response = CompactedResponse.model_construct(id=served.response_id, output=served.items(), usage=None)
            else:
                response = await client().responses.compact(**arguments)
        except BaseException as error:
            await recorder.step_async(partial(Step.fail_request, request=request.running, error=error))
            raise
        request.raw = billed_fields(response)
        reported = _response_usage_to_usage(response.usage) if response.usage else Usage()
        usage = request.usage(ModelResponse([], reported, response.id))
        usage = [each.replace(note=each.note or "compaction") for each in usage]
        uuids = self._reply_uuids = [new_uuid() for _ in response.output or ()]
        if runs.latest:
            runs.latest.spend.add_recorded(reported)
        await recorder.step_async(lambda step: step.finish_request(request.running, usage, uuids))
        return response

    async def replace(self, replacement: Sequence[Any]) -> bool:
        """Put the result in the place of what was read, and return whether that was still there."""
        covered = None if self._stored is None else [event.uuid for event, _ in self._stored]
        items, uuids, run = list(map(as_item, replacement)), self._reply_uuids, self._runs.latest
        self._stored, self._reply_uuids = None, []

        def work(step: Step) -> bool:
            if run and not (run.calls.any_is_running or run.spend.awaited):
                run.spend.reconcile(step)  # the SDK's own compacting session shows its usage only in the run's total
            return self._runs.context.replace(step, covered, items, uuids)

        return await self._recorder().step_async(work, strict=True)

    def _recorder(self) -> RunRecorder:
        run = self._runs.current
        return run.recorder if run and run.sees_result else self._runs.recorder.next_run()


class BilledCompactionSession(OpenAIResponsesCompactionSession):
    """This session records a compaction's request by wrapping the client, since no hook reports it."""

    def __init__(self, session: Session, compaction: AgentsCompaction, **options: Any) -> None:
        super().__init__(session.session_id, session, **options)
        self._compaction = compaction

    @property
    def client(self) -> Any:
        return SimpleNamespace(responses=SimpleNamespace(compact=self._compact))

    async def run_compaction(self, args: Any = None, *, wrapper: Any = None) -> None:
        """Compact the context. By hand it sends the stored items, as the last response may not have seen them all."""
        by_hand = {"compaction_mode": "input"} if wrapper is None and self.compaction_mode == "auto" else {}
        await super().run_compaction(by_hand | (args or {}), wrapper=wrapper)  # type: ignore[arg-type]

    async def _compact(self, **arguments: Any) -> Any:
        return await self._compaction.request(lambda: super(BilledCompactionSession, self).client, arguments)
