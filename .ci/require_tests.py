"""Fails if a JUnit file shows no test that ran. pytest exits with 0 after skipping them all."""

import sys
from xml.etree import ElementTree

if __name__ == "__main__":
    (path,) = sys.argv[1:]
    cases = list(ElementTree.parse(path).iter("testcase"))
    if all(case.find("skipped") is not None for case in cases):
        sys.exit(f"No test ran: {path} holds {len(cases)}, all skipped. See it for the reasons.")
