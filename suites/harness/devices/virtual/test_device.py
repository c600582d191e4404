"""A process keeps its virtual GPUs for good, so their tests run in a session of their own."""

import shutil

from suites.harness.sessions import ROOT, lay_out, run_pytest


def test_the_conformance_suite_and_the_sample_pass_on_virtual_gpus(tmp_path):
    folder = lay_out(tmp_path, "virtual_gpus")
    without_ranks = shutil.ignore_patterns("test_gloo_*", "test_nccl_*", "test_pretend_nodes.py")
    shutil.copytree(ROOT / "suites" / "gpus", folder / "gpus", ignore=without_ranks)

    session = run_pytest(folder, "-p", f"{__package__}.installing", OMP_NUM_THREADS="1")

    assert session.status == 0, session.output
    not_passed = [name for name, outcome in session.outcomes.items() if outcome != "passed"]
    assert all("triton" in name for name in not_passed), session.output
    assert session["test_the_fix_works_and_the_fault_shows[wait_stream]"].outcome == "passed"
