"""A target and its drafts, put together with an engine. The library and the server each run one."""

import time
from collections.abc import Callable

from leadout.engine.inputs import RequestMaker, Target
from leadout.engine.loop import Engine
from leadout.engine.scheduler import Scheduler
from leadout.settings import BatchLimits
from leadout.speculation.drafters.history import HistoryDrafter
from leadout.speculation.drafters.protocol import Drafts


class Writer:
    def __init__(
        self,
        target: Target,
        drafts: Drafts,
        limits: BatchLimits | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.target, self.drafts, limits = target, drafts, limits or BatchLimits()
        history = HistoryDrafter() if limits.share_text else None
        engine = Engine(target.model, [*([history] if history else []), *drafts.drafters], clock)
        self.requests = RequestMaker(target, engine)
        self.scheduler = Scheduler(engine, limits, history.remember if history else None)
