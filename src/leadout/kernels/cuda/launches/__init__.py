"""From a step to its launches, with a module for each family of kernels."""

from collections.abc import Iterator

from leadout.kernels import operations as ops
from leadout.kernels.cuda.frame import Frame
from leadout.kernels.cuda.fusion import Heads, Pause
from leadout.kernels.cuda.launches import attention, products, recurrence, rows
from leadout.kernels.cuda.sources import Launch


def launches_of(frame: Frame) -> Iterator[Launch | Pause]:
    yield from attention.find_turns(frame)
    for step in frame.steps.steps:
        if isinstance(step, Heads):
            yield from attention.prepare_heads(frame, step)
            continue
        if isinstance(step.operation, Pause):
            if not step.outputs or any(map(frame.rows, step.outputs)):
                yield step.operation
            continue
        operation, ending = step.operation, step.endings[0]
        if not frame.rows(ending.value):
            continue
        match operation:
            case ops.Multiply():
                yield from products.multiply(frame, operation, step.endings)
            case ops.MixExperts():
                yield from products.mix_experts(frame, operation, ending)
            case ops.Attend():
                yield from attention.attend(frame, operation, ending)
            case ops.Recur():
                yield from recurrence.recur(frame, operation)
            case ops.Embed():
                yield rows.embed(frame, operation, ending)
            case ops.Normalize():
                yield rows.normalize(frame, operation, ending)
            case _:
                yield rows.elementwise(frame, operation, ending)
