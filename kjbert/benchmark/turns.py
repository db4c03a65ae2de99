"""Lets programs run one at a time, in short turns, so that the machine's drift hits all alike."""

import logging
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from kjbert.benchmark.contestant import Contestant, Program, Record

logger = logging.getLogger(__name__)

# In turns. Nobody sits a round out: XLA aborts when a collective waits too long.
SHORTEST, LONGEST = 0.2, 4.0
REPORT_SECONDS = 30.0


@dataclass(frozen=True)
class Pace:
    """How many tokens a program has trained on, and how many it now gets through in a second."""

    tokens: float
    rate: float


def pace_of(record: Record) -> Pace | None:
    """None until the program has shown its speed."""
    steps = record.steps
    recent = steps[-30:]
    if len(recent) < 2 or recent[-1].clock <= recent[0].clock:
        return None
    rate = sum(step.line["tokens"] for step in recent[1:]) / (recent[-1].clock - recent[0].clock)
    if rate <= 0:
        return None
    # A step can take many turns, so the unfinished one counts too.
    begun = min((record.seconds - steps[-1].clock) * rate, steps[-1].line["tokens"])
    return Pace(sum(step.line["tokens"] for step in steps) + begun, rate)


def turn_lengths(paces: Sequence[Pace | None], turn: float) -> list[float]:
    """Size one round's turns so that all programs reach the same token at about the same time."""
    known = [pace for pace in paces if pace is not None]
    if not known or len(known) < len(paces):
        # Those that already train hold back for those that are still starting.
        return [turn if pace is None else turn * SHORTEST for pace in paces]
    target = statistics.fmean(pace.tokens for pace in known)
    target += turn * statistics.geometric_mean(pace.rate for pace in known)
    wanted = [(target - pace.tokens) / pace.rate for pace in known]
    return [min(max(seconds, turn * SHORTEST), turn * LONGEST) for seconds in wanted]


def take_turns(programs: Sequence[Program], turn: float = 1.0) -> dict[str, Record]:
    """Run the programs to their ends. No process outlives the call, however it ends."""
    with ExitStack() as stack:
        everyone = [stack.enter_context(Contestant(program)) for program in programs]
        yardsticks = [each for each in everyone if each.program.endless]
        for each in yardsticks:
            while not each.record.events:
                each.take_turn(turn)
        reported = time.monotonic()
        while running := [e for e in everyone if not e.finished and not e.program.endless]:
            paced = [each for each in running if each.program.progress is not None]
            lengths = turn_lengths([pace_of(each.record) for each in paced], turn)
            length_of = dict(zip(paced, lengths, strict=True))
            for each in running + yardsticks:
                each.take_turn(length_of.get(each, turn * each.program.share))
            if time.monotonic() - reported > REPORT_SECONDS:
                reported = time.monotonic()
                logger.info("%s.", "; ".join(_state(each) for each in running))
    for each in everyone:
        if each.record.overrun_seconds:
            logger.warning(
                "The benchmark was suspended for %.0f s in a turn of %s, whose times may be too "
                "long by as much. Run it again.",
                *(each.record.overrun_seconds, each.program.name),
            )
    return {each.program.name: each.record for each in everyone}


def run_alone(program: Program) -> Record:
    """Run a program without pauses, with the same clean-up and the same report of a failure."""
    with Contestant(program) as contestant:
        contestant.take_turn(float("inf"))
    return contestant.record


def _state(contestant: Contestant) -> str:
    steps = len(contestant.record.steps)
    state = f"{contestant.program.name}: {contestant.record.seconds:.0f} s"
    return f"{state}, step {steps}" if steps else state
