"""A plugin for sessions under test: writes each report as a line of JSON."""

import json
import os


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder())


class Recorder:
    def pytest_runtest_logreport(self, report):
        entry = {
            "name": report.nodeid.partition("::")[2],
            "when": "subtest" if hasattr(report, "context") else report.when,
            "outcome": report.outcome,
            "xfail": hasattr(report, "wasxfail"),
            "text": report.longreprtext,
            "properties": dict(report.user_properties),
            "sections": dict(report.sections),
            "duration": report.duration,
        }
        with open(os.environ["RECORDED_REPORTS"], "a") as file:
            print(json.dumps(entry), file=file)
