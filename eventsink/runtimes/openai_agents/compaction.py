"""This module extends the SDK's compacting session to record what each compaction costs."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from agents import OpenAIResponsesCompactionSession, Session

from eventsink.runtimes.openai_agents.recorder import AgentsRecorder
from eventsink.runtimes.openai_agents.usage import SdkTokenCounts


class BilledCompactionSession(OpenAIResponsesCompactionSession):
    """This session records a compaction's usage by wrapping the client, since no hook reports the request."""

    def __init__(self, session: Session, recorder: AgentsRecorder, **options: Any) -> None:
        super().__init__(session.session_id, session, **options)
        self._recorder = recorder

    @property
    def client(self) -> Any:
        return SimpleNamespace(responses=SimpleNamespace(compact=self._compact))

    async def _compact(self, **request: Any) -> Any:
        response = await super().client.responses.compact(**request)
        if response.usage is not None:
            counts = SdkTokenCounts.of(response.usage)
            self._recorder.compactions.append(counts)
            provider = self._recorder.settings.provider
            await self._recorder.channel.emit(
                counts.to_usage(model=self.model, provider=provider, request_id=response.id, note="compaction")
            )
        return response
