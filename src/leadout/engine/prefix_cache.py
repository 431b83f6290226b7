"""Keeps finished requests' caches, and gives a new request the one that saves it the most."""

from collections.abc import Iterable

from leadout.cache.cached_tokens import CachedTokens
from leadout.engine.request import Request, Session

MAX_ENTRIES = 64  # each is compared with every new prompt
SWITCH_GAIN = 32  # tokens to be saved before a cache that has been started is given up


class PrefixCache:
    def __init__(self, budget: int | None) -> None:
        """`budget` is in bytes. None keeps the last cache alone, whatever its size."""
        self._budget = budget
        self._entries: list[tuple[Session, int, int]] = []  # with tokens and bytes; oldest first

    @property
    def nbytes(self) -> int:
        return sum(size for _, _, size in self._entries)

    def clear(self) -> None:
        self._entries = []

    def keep(self, session: Session, tokens: int, size: int) -> None:
        if self._budget is None:
            self._entries = [(session, tokens, size)]
        elif self._budget and size <= self._budget:
            self._entries.append((session, tokens, size))
            while self.nbytes > self._budget or len(self._entries) > MAX_ENTRIES:
                del self._entries[0]

    def supply(self, request: Request, running: Iterable[Session]) -> None:
        """Give `request` a better cache than its own, if one is kept or in use by another."""
        own = request.session

        def saved(session: Session) -> int:
            if session.target is None or session.source != own.source:
                return 0
            return len(own.source) + session.target.reusable(request.tokens)

        best = saved(own) + SWITCH_GAIN if own.target else 0
        if self._entries:
            entry = max(reversed(self._entries), key=lambda entry: saved(entry[0]))
            session, tokens, _ = entry
            if (gain := saved(session)) > best:
                # A conversation's next turn takes its cache along. Others leave it for that turn.
                wanted_again = self._budget is not None and gain < tokens - SWITCH_GAIN
                fork = _fork(session) if wanted_again else None
                self._entries = [other for other in self._entries if other is not entry]
                self._entries += [entry] if fork else []
                request.session, best = fork or _handed_on(session), gain + SWITCH_GAIN
        if self._budget is None:
            self.clear()  # or two caches would be held for one request
        donor = max(running, key=saved, default=own)
        if self._budget != 0 and saved(donor) > best:
            request.session = _fork(donor) or request.session
        if request.session is not own and not request.prefilled:
            request.stats.cached_tokens = min(saved(request.session), request.stats.prompt_tokens)


def _handed_on(session: Session) -> Session:
    """Only caches pass on. Whatever else a drafter has noted of a text stays with that text."""
    states = {
        drafter: state
        for drafter, state in session.drafter_states.items()
        if all(isinstance(value, CachedTokens) for value in state.values())
    }
    return Session(session.source, session.target, states)


def _fork(session: Session) -> Session | None:
    if not (session.target and (target := session.target.fork())):
        return None
    forks = {
        drafter: {name: cache.fork() for name, cache in state.items()}
        for drafter, state in _handed_on(session).drafter_states.items()
    }
    states = {drafter: state for drafter, state in forks.items() if None not in state.values()}
    return Session(session.source, target, states)
