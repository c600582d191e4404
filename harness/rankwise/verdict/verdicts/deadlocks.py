"""`deadlock`: calls that are proved never to complete."""

from collections.abc import Collection, Iterable, Sequence

from rankwise.verdict.events import Queue
from rankwise.verdict.meeting import Arrival, Meeting, Need
from rankwise.verdict.stuck import Standstill
from rankwise.verdict.text import fold, labelled_rows, name_ranks, paragraphs, table
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Ranks, Verdict, on_calls

_ON_THE_HOST = {
    "connect": "A group's first call on a GPU needs every rank, even if it is a batch of messages.",
    "split_group": "With device_id, every rank must join the making of a group, members or not.",
}


def abandoned(ranks: Ranks, needs: dict[Meeting, Need], gone: Iterable[int]) -> Verdict:
    """Calls that can never be matched, because the ranks they need have finished."""
    arrivals = [each for meeting in needs for each in meeting.checked.values()]
    oldest: dict[int, Arrival] = {}
    for arrival in sorted(arrivals, key=lambda each: each.ticket):
        oldest.setdefault(arrival.rank, arrival)
    needed = {rank for need in needs.values() for rank in need.ranks}
    # Nobody is needed by a receive from any source in a group of one.
    blamed = tuple(sorted(needed.intersection(gone) or oldest))
    rows = labelled_rows(fold((rank, parts.call_cells(each)) for rank, each in oldest.items()))
    idle = [rank for rank in blamed if rank not in oldest]
    if idle:
        rows.append((name_ranks(idle), "finished"))
    cause = f"{name_ranks(blamed)} finished without joining {_title(next(iter(needs)))}"
    shown = oldest.values()
    body = paragraphs("\n".join(table(rows)), _rules_of_nccl(shown), parts.while_handling(shown))
    return on_calls("deadlock", ranks, oldest.values(), blamed, cause, body)


def cycle(ranks: Ranks, standstill: Standstill) -> Verdict:
    """Ranks that wait for each other."""
    blamed = tuple(standstill.in_cycles())
    arrivals = [meeting.arrivals[rank] for rank, meeting in standstill.waits.items()]
    verb = "wait for each other" if len(blamed) > 1 else "waits for itself"
    body = paragraphs(
        parts.who_waits(standstill),
        _rules_of_nccl(arrivals),
        _waits_in_kernels(ranks, blamed),
        parts.while_handling(arrivals),
    )
    return on_calls("deadlock", ranks, arrivals, blamed, f"{name_ranks(blamed)} {verb}", body)


def ring(ranks: Ranks, fences: Sequence[tuple[int, Meeting]]) -> Verdict:
    """Calls on CUDA streams, each of which can start only when the next is done."""
    arrivals = [meeting.arrivals[rank] for rank, meeting in fences]
    rows = ((each.rank, (f"in {each.entered.group}", *parts.call_cells(each))) for each in arrivals)
    blamed = tuple(sorted({arrival.rank for arrival in arrivals}))
    cause = f"the CUDA streams of {name_ranks(blamed)} wait for each other"
    body = paragraphs(parts.rank_table(rows), _rule_broken(arrivals))
    return on_calls("deadlock", ranks, arrivals, blamed, cause, body)


def _rule_broken(arrivals: Sequence[Arrival]) -> str:
    if len({arrival.entered.group for arrival in arrivals}) > 1:
        return (
            "  NCCL needs the calls of different groups in one order on all ranks, even async ones."
        )
    return (
        "  NCCL runs calls in the order of issue, and buffers no send. Put the messages in one\n"
        "  dist.batch_isend_irecv, or have one side send while the other receives."
    )


def _rules_of_nccl(arrivals: Collection[Arrival]) -> str:
    """What is behind a wait that gloo would not have had."""
    rules = [_ON_THE_HOST.get(arrival.signature.op) for arrival in arrivals]
    messages = [each.entered for each in arrivals if each.signature.op in ("send", "recv")]
    if len({each.queue is Queue.PAIR for each in messages if each.stream is not None}) > 1:
        rules.append("Without device_id, a message in a batch never meets one outside a batch.")
    # Ranks that are still connecting wait on the host, before their streams can form a ring.
    ops = [each.signature.op for each in messages if each.stream is not None]
    if len(ops) == len(arrivals) > 1 and len(set(ops)) == 1:
        rules.append(_rule_broken(list(arrivals)).lstrip())
    return "\n".join(f"  {rule}" for rule in dict.fromkeys(rules) if rule)


def _waits_in_kernels(ranks: Ranks, blamed: Iterable[int]) -> str:
    """The waits that only virtual GPUs have, and that may be all that is wrong."""
    rows = []
    for rank in blamed:
        status = ranks[rank].status
        if status and status.kernel:
            rows.append((rank, ("waits in a kernel", status.kernel.place, status.kernel.source)))
    if not rows:
        return ""
    return (
        f"{parts.rank_table(rows)}\n"
        "  A real GPU's host would run on there, but a virtual GPU cannot queue this\n"
        "  kernel. If the peers wait only for what that host does next, real GPUs do not\n"
        "  deadlock: do that before this line, or run the test on real ones."
    )


def _title(meeting: Meeting) -> str:
    if meeting.is_message:
        return f"a {meeting.first.signature.op} in {meeting.group}"
    if meeting.first.signature.op in _ON_THE_HOST:
        return f"NCCL's {meeting.first.signature.op} of {meeting.group}"
    if meeting.is_collective:
        return f"collective #{meeting.position} of {meeting.group}"
    return f"the making of {meeting.group}"
