"""Finds messages that count on their tags, which NCCL ignores."""

from collections import Counter

from rankwise.verdict.meeting import Arrival
from rankwise.verdict.signature import Group

_MOST_TAGS = 1024  # of one sender and receiver, that have not found their like


class IgnoredTags:
    """Tags that merely differ do no harm. Those that would pair up in another order do."""

    def __init__(self) -> None:
        # How many more sends than receives have had each tag, by group, sender and receiver.
        self._balances: dict[tuple[Group, int, int], Counter[int]] = {}

    def fit(self, one: Arrival, other: Arrival) -> bool:
        """Note a send and the receive that it was paired with. False if it completes a swap."""
        send, receive = (one, other) if one.signature.op == "send" else (other, one)
        sent, wanted = send.signature.tag, receive.signature.tag
        if sent == wanted or not (send.checked and receive.checked):
            return True
        key = send.entered.group, send.rank, receive.rank
        balance = self._balances.setdefault(key, Counter())
        for tag, change in ((sent, 1), (wanted, -1)):
            balance[tag] += change
            if not balance[tag]:
                del balance[tag]
        if len(balance) > _MOST_TAGS:
            del self._balances[key]
        return bool(balance)
