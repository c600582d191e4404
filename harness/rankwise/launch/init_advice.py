"""Points to `init=False` where a test has failed by trying to make the default group itself."""

from dataclasses import replace

from rankwise.launch.outcome import Finding, Outcome
from rankwise.verdict.text import paragraphs

# torch's words for a second default group, and for an address that is missing, and Python's.
_SYMPTOMS = (
    "initialize the default process group twice",
    "MASTER_ADDR expected, but not set",
    "MASTER_PORT expected, but not set",
    "KeyError: 'MASTER_ADDR'",
    "KeyError: 'MASTER_PORT'",
)
_ADVICE = (
    "  rankwise has made the default group for this test. To make it yourself, as under torchrun,\n"
    "  pass init=False, as in @pytest.mark.ranks(2, init=False). That also sets MASTER_ADDR and\n"
    "  MASTER_PORT."
)


def with_init_advice(outcome: Outcome) -> Outcome:
    verdict = outcome.of_test.verdict if outcome.of_test else None
    if not (verdict and verdict.lead and any(text in verdict.lead.summary for text in _SYMPTOMS)):
        return outcome
    advised = replace(verdict, body=paragraphs(verdict.body, _ADVICE))
    return replace(outcome, of_test=Finding.of(advised))
