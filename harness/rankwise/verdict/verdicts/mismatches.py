"""`mismatch`: ranks made different calls where they had to make the same."""

import re
from collections import Counter
from itertools import chain, repeat

from rankwise.verdict.meeting import MAKING, Arrival, Meeting
from rankwise.verdict.signature import Signature
from rankwise.verdict.text import fold, labelled_rows, minority, name_ranks, paragraphs, table
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Ranks, Verdict, on_calls

_RAW_MEMORY = "  The backend moves raw memory, whatever the strides. Pass tensor.contiguous()."
_IGNORED_TAGS = (
    "  NCCL ignores tags, and pairs messages as they come. Receive them in the order sent."
)


def mismatch(ranks: Ranks, meeting: Meeting, last_agreed: Meeting | None) -> Verdict:
    if meeting.position == MAKING:
        return _members_differ(ranks, meeting)
    arrivals = meeting.checked
    lines = _calls_table(arrivals, meeting.is_message)
    if meeting.is_message:
        cause = f"a send and its receive disagree, in {meeting.group}"
        blamed = tuple(sorted(arrivals))
        if len({arrival.signature.tag for arrival in arrivals.values()}) > 1:
            lines.append(_IGNORED_TAGS)
    else:
        cause, blamed, notes = _diagnose(meeting)
        lines += [*notes, *_surroundings(meeting, last_agreed)]
    errors = parts.own_errors(ranks)
    failed_before = {rank: end for rank, end in errors.items() if rank not in arrivals}
    body = paragraphs(
        "\n".join(lines),
        parts.while_handling(arrivals.values()),
        parts.tracebacks(failed_before),
        parts.aftermath(ranks, exclude=failed_before),
    )
    return on_calls("mismatch", ranks, arrivals.values(), blamed, cause, body)


def _diagnose(meeting: Meeting) -> tuple[str, tuple[int, ...], list[str]]:
    """The cause of a disputed collective, the ranks to blame, and any lines that explain it."""
    title = f"collective #{meeting.position} of {meeting.group}"
    cause = f"ranks disagree on {title}"
    signatures = {rank: arrival.signature for rank, arrival in meeting.checked.items()}
    sides = fold((rank, signature.terms) for rank, signature in signatures.items())
    if len(sides) > 1:
        orders = {signature.memory.shared for signature in signatures.values()}
        return cause, minority(sides.values()), [_RAW_MEMORY] if len(orders) > 1 else []
    misread = tuple(sorted(rank for rank, each in signatures.items() if each.memory.misread))
    if misread:
        return f"gloo would give wrong values in {title}", misread, [_RAW_MEMORY]
    crossing = meeting.crossing()
    if crossing:
        sender, receiver = crossing
        note = f"  what rank {sender} sends lies in another order than rank {receiver}'s output"
        return cause, tuple(sorted(set(crossing))), [note, _RAW_MEMORY]
    blamed, note = _blame_splits(meeting)
    return cause, blamed, [note]


def _members_differ(ranks: Ranks, making: Meeting) -> Verdict:
    arrivals = making.arrivals.values()
    sides = fold((each.rank, each.entered.group) for each in arrivals)
    rows = (
        (each.rank, (f"making {each.entered.group}", *parts.site_cells(each))) for each in arrivals
    )
    body = paragraphs(
        parts.rank_table(rows),
        "  Every rank must call new_group for every group, its own or not, in one order.",
        parts.aftermath(ranks),
    )
    cause = "ranks disagree on the members of a new group"
    return on_calls("mismatch", ranks, arrivals, minority(sides.values()), cause, body)


def _blame_splits(meeting: Meeting) -> tuple[tuple[int, ...], str]:
    """The ranks in most of an all-to-all's conflicts, and a line about the first conflict."""
    conflicts = list(meeting.split_conflicts())
    counts = Counter(rank for pair in conflicts for rank in pair)
    most = max(counts.values())
    blamed = tuple(sorted(rank for rank, count in counts.items() if count == most))
    sender, receiver = conflicts[0]
    return blamed, f"  what rank {sender} sends is not what rank {receiver} expects"


def _surroundings(meeting: Meeting, last_agreed: Meeting | None) -> list[str]:
    lines = []
    absent = set(meeting.group.members).difference(meeting.arrivals)
    if absent:
        lines.append(f"  not there yet: {name_ranks(absent)}")
    if last_agreed:
        lines.append(f"  last agreed: #{last_agreed.position} {last_agreed.first.signature}")
    return lines


def _calls_table(arrivals: dict[int, Arrival], is_message: bool) -> list[str]:
    devices = {
        arrival.signature.memory.device
        for arrival in arrivals.values()
        if arrival.signature.tensors
    }
    underline = len({arrival.signature.terms for arrival in arrivals.values()}) > 1
    calls = fold(
        (rank, (_with_memory(arrival.signature, len(devices) > 1), *parts.site_cells(arrival)))
        for rank, arrival in arrivals.items()
    )
    rows = labelled_rows(calls)
    lines = table(rows)
    all_shown = len(rows[-1]) > 2
    if not (underline and all_shown):
        return lines
    mine, theirs = rows[-1][1], rows[0][1]
    if is_message:  # its two ends always differ in their op and their peer
        mine, theirs = (
            re.sub(r" (to|from) .*", "", each.partition(" ")[2]) for each in (mine, theirs)
        )
    carets = _carets(lines[-1], mine, theirs)
    return [*lines, carets] if carets else lines


def _with_memory(signature: Signature, with_device: bool) -> str:
    words, memory = [str(signature)], signature.memory
    if memory.sparse:
        words.append("sparse")
    if memory.strides:
        words.append(f"strides {memory.strides}")
    if with_device and signature.tensors:
        words.append(f"on {memory.device}")
    return " ".join(words)


def _carets(line: str, signature: str, other: str) -> str:
    """Underline the first word of a signature that differs from another's."""
    column = line.index(signature)
    for mine, theirs in zip(_words(signature), chain(_words(other), repeat("")), strict=False):
        column = line.index(mine, column)
        if mine != theirs:
            return " " * column + "^" * len(mine)
        column += len(mine)
    return ""


def _words(signature: str) -> list[str]:
    return signature.replace("[", " [").split()
