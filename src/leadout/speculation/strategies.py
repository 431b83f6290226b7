"""Grows a step's drafts. Each function yields what it wants asked, so that the loop can put many
requests' questions to a drafter at once, and returns the nodes that the target is to score."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from leadout.speculation.planner.costs import MAX_ROWS
from leadout.speculation.planner.planner import Planner
from leadout.speculation.tree import Node

BRANCHES = 3  # guesses for one place; a fourth is hardly ever worth its row
LOOKAHEAD = 40  # the longest chain that the planner asks for
LONGEST_QUEUED = 15  # with the root, 16 rows: each further shape is one more graph to record
HOPELESS = 0.01  # no row is this cheap


@dataclass(frozen=True)
class Ask:
    drafter: int
    nodes: Sequence[Node]
    limit: int  # the longest chain after each
    branches: int = 1  # 1 asks for a chain


Growth = Generator[Ask, None, list[Node]]


def no_drafts(roots: Sequence[Node]) -> Growth:
    yield from ()
    return list(roots)


def fixed_chain(root: Node, drafters: Sequence[int], length: int, end: frozenset[int]) -> Growth:
    """γ drafts, as in the papers, from the first of `drafters` that has any."""
    chain = [root]
    for drafter in drafters:
        while len(chain) <= length and not _ends(chain[-1], root, end):
            yield Ask(drafter, chain[-1:], length + 1 - len(chain))
            if not chain[-1].children:
                break
            chain = list(root.walk())
    return chain


def planned_chain(
    root: Node, planner: Planner, drafters: Sequence[int], depth: int, end: frozenset[int]
) -> Growth:
    """A chain for the rules that take no trees. Whether a draft is verified is settled before it
    is drawn: dropping a drawn one for looking unsure would bias the text."""
    chain = [root]
    if planner.explore(depth, depth) == 0:
        return chain
    for drafter in drafters:
        record = planner.drafters[drafter]
        while len(chain) <= depth and not _ends(tip := chain[-1], root, end):
            price = planner.row_price(len(chain) - 1)
            if not (planner.queries_to_ask(drafter, [tip.reach], price) or record.due):
                break
            yield Ask(drafter, [tip], min(depth + 1 - len(chain), LOOKAHEAD))
            _weigh(root, planner)
            proposed = list(tip.walk())[1:]
            if not any(node.draft_probs is not None for node in proposed):
                worth = planner.drafts_to_verify([node.reach for node in chain[1:] + proposed])
                del proposed[max(0, worth + 1 - len(chain)) :]
            chain += proposed
            if not proposed or chain[-1].children:
                chain[-1].children.clear()
                break
    return chain


def planned_tree(
    root: Node, planner: Planner, depth: int, end: frozenset[int], without: int | None = None
) -> Growth:
    """Spend the pass's cheap rows where acceptance is likeliest: on second guesses where the
    drafters are unsure, and on depth where they are sure."""
    ranked = [root]
    asking = True
    while asking:
        asking = False
        for drafter, record in enumerate(planner.drafters):
            if drafter == without:
                continue
            count = planner.drafts_to_verify([node.reach for node in ranked[1:]])
            # A new draft takes one more row, or the row of the least likely draft.
            price = min(planner.row_price(count), ranked[count].reach)
            openings = {
                node: node.reach * (1 - _guessed(node))
                for node in ranked[: count + 1]
                if drafter not in node.votes
                and len(node.path) < depth
                and not _ends(node, root, end)
            }
            places = sorted(openings, key=openings.__getitem__, reverse=True)
            del places[planner.queries_to_ask(drafter, [openings[n] for n in places], price) :]
            if not places and record.due:
                places = [root]
            if places:
                places.sort(key=lambda node: len(node.path))
                yield Ask(drafter, places, min(depth - len(places[-1].path), LOOKAHEAD), BRANCHES)
                ranked, asking = _weigh(root, planner), True
    count = planner.drafts_to_verify([node.reach for node in ranked[1:]])
    chosen = set(ranked[: planner.explore(count, len(ranked) - 1) + 1])
    return [node for node in root.walk() if node in chosen]


def tree_or_queued_chain(
    root: Node, planner: Planner, drafter: int, depth: int, room: int, end: frozenset[int]
) -> Growth:
    """A draft model on a GPU is not asked, as each answer would have to be waited for. The step
    takes the other drafters' tree or a chain of its, whose length is fixed here."""
    nodes = yield from planned_tree(root, planner, depth, end, without=drafter)
    reaches = [node.reach for node in nodes[1:]]
    root.queued = planner.chain_length(drafter, min(depth, room, LONGEST_QUEUED), reaches)
    return [root] if root.queued else nodes


def fixed_queued_chain(
    root: Node, others: Sequence[int], length: int, room: int, end: frozenset[int]
) -> Growth:
    """`fixed_chain`, where the last resort is a draft model on a GPU."""
    chain = yield from fixed_chain(root, others, length, end)
    root.queued = min(length, room) if len(chain) == 1 else 0
    return chain


def draft_beams(
    scores: dict[Node, float],
    planner: Planner,
    drafter: int,
    depth: int,
    fixed: bool,
    end: frozenset[int],
) -> Growth:
    """The draft's own, wider beam search from the target's beams (Leviathan et al., A.4)."""
    nodes, record = list(scores), planner.drafters[drafter]
    roots, width = len(nodes), len(nodes) + (len(nodes) + 1) // 2
    for level in range(1, depth + 1):
        price = planner.row_price(len(nodes) - roots, width) if not fixed else 0
        if not (fixed or record.due) and (
            record.hit_rate**level < price + planner.rate * record.costs(len(scores))
        ):
            break
        yield Ask(drafter, list(scores), 1, width)
        found = {
            node.children[token]: score + math.log(max(confidence, 1e-30))
            for node, score in scores.items()
            for token, confidence in node.votes[drafter].items()
            if token not in end
        }
        scores = {n: found[n] for n in sorted(found, key=found.__getitem__, reverse=True)[:width]}
        nodes += scores
        if not scores:
            break
    return nodes


def _ends(node: Node, root: Node, end: frozenset[int]) -> bool:
    return node is not root and node.path[-1] in end


def _guessed(node: Node) -> float:
    return sum(child.chance for child in node.children.values())


def _weigh(root: Node, planner: Planner) -> list[Node]:
    """Work out each node's chances. Returns those worth a thought, likeliest first."""
    nodes = [root]
    for node in nodes:
        chances = {token: planner.calibration.chance(node.votes, token) for token in node.children}
        scale = 1 / max(1, sum(chances.values()) / 0.998)  # at most one of them is right
        for token, child in node.children.items():
            child.chance = chances[token] * scale
            child.reach = node.reach * child.chance
            if child.reach > HOPELESS:
                nodes.append(child)
    return sorted(nodes, key=lambda node: -node.reach)[:MAX_ROWS]
