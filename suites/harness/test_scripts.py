"""`rankwise.run_script`, and the `rankwise` command."""

import gzip
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import rankwise
from rankwise import command
from rankwise.command import arguments
from rankwise.launch import supervisor
from rankwise.launch.options import OPTIONS
from suites.harness.sessions import environment

START = """\
import os, sys
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
"""
GLOOS_GREETING = re.compile(r"\[Gloo\] .*\n")  # on standard output, in older releases
# Ten rows are split unevenly at 3 and 4 ranks. The gather is on line 7.
UNEVEN = """
rows = torch.arange(10).tensor_split(size)[rank]
dist.all_gather([torch.empty_like(rows) for _ in range(size)], rows)
print("gathered", *sys.argv[1:])
"""
PAUSING = """
import os, signal
print(os.getpid())
signal.pause()
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, body, start=START):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(start + textwrap.dedent(body).lstrip("\n"))
    return name


def outputs_of(*words, **settings):
    return [GLOOS_GREETING.sub("", each) for each in rankwise.run_script(*words, **settings)]


def failure_of(*words, **settings):
    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run_script(*words, timeout=60, **settings)
    return caught.value


@pytest.fixture
def rankwise_command(monkeypatch, capsys):
    """The command, in this process, which saves starting a template for each test."""

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        try:
            code = command.main()
        except SystemExit as stop:
            code = stop.code
        return code, "".join(reversed(capsys.readouterr()))

    return run


def test_each_rank_is_main_and_imports_its_modules_with_its_own_environment():
    write("a project/settings.py", "import os; PLACE = os.environ['LOCAL_RANK']", start="")
    body = """
        import pickle, settings
        class Own: ...
        pickle.dumps(Own())
        print(__name__, rank, settings.PLACE, sys.argv, end="")
    """
    script = write("a project/train.py", body)
    outputs = outputs_of(Path(script), "--name=a b", 3, ranks=4, nodes=2)
    assert outputs == [
        f"__main__ {rank} {rank % 2} ['a project/train.py', '--name=a b', '3']" for rank in range(4)
    ]


def test_a_module_runs_in_its_package():
    write("package/__init__.py", "import os; RANK = os.environ['RANK']", start="")
    write("package/train.py", "from . import RANK; print(__name__, RANK, sys.argv[1:])")
    outputs = outputs_of("-m", "package.train", "-m")
    assert outputs == ["__main__ 0 ['-m']\n", "__main__ 1 ['-m']\n"]


def test_long_output_comes_back_whole():
    script = write("train.py", "print(str(rank) * 300_000)")
    assert outputs_of(script) == [f"{rank}" * 300_000 + "\n" for rank in range(2)]


def test_a_script_ends_as_its_interpreter_would():
    body = """
        import atexit, gzip, threading
        main = threading.main_thread()
        threading.Thread(target=lambda: (main.join(), dist.barrier(), print("thread"))).start()
        atexit.register(print, "at exit")
        plain, packed = open(f"{rank}.txt", "w"), gzip.open(f"{rank}.gz", "wt")
        plain.write("never closed"), packed.write("never closed")
    """
    assert outputs_of(write("train.py", body)) == ["thread\nat exit\n"] * 2
    assert Path("1.txt").read_text() == "never closed"
    assert gzip.decompress(Path("1.gz").read_bytes()) == b"never closed"


def test_a_script_may_end_with_work_on_its_gpu(rankwise_command):
    body = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device=f"cuda:{dist.get_rank()}"))
    """
    write("train.py", body, start="")
    code, output = rankwise_command("rankwise --ranks=2 --virtual-gpus=2 train.py")
    assert code == 0, output


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_main_has_the_module_of_builtins_and_its_globals_are_dropped(words):
    body = """
        import tempfile
        def in_a_cycle_with_the_globals(): ...
        scratch = tempfile.NamedTemporaryFile(dir=".", suffix=".scratch")
        __builtins__.print("made")
    """
    write("train.py", body, start="")
    assert outputs_of(*words, ranks=1) == ["made\n"]
    assert not list(Path().glob("*.scratch"))


def test_a_script_that_fails_runs_its_exit_steps_after_the_verdict():
    body = """
        import atexit, gzip, threading
        log, main = gzip.open("log.gz", "wt") if rank else None, threading.main_thread()
        if rank == 1:
            threading.Thread(target=lambda: (main.join(), log.write("thread, "))).start()
            atexit.register(log.write, "at exit")
            raise ValueError("no data")
        dist.barrier()
    """
    failure = failure_of(write("train.py", body))
    assert (failure.kind, failure.blamed) == ("error", (1,)), failure
    assert gzip.decompress(Path("log.gz").read_bytes()) == b"thread, at exit"


def test_exit_steps_that_hang_do_not_hide_a_failure(rankwise_command, monkeypatch):
    monkeypatch.setattr(supervisor, "_SECONDS_TO_TIDY", 0.2)
    write("train.py", "import atexit, signal; atexit.register(signal.pause); 1 / 0", start="")
    code, output = rankwise_command("rankwise --ranks=1 train.py")
    assert code == 1 and "ZeroDivisionError" in output, output


DYING = """
import atexit, pathlib, rankwise
saved = pathlib.Path("saved")
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if rank == 0:
        saved.unlink(missing_ok=True)
        atexit.register(saved.touch)
    try:
        with rankwise.inject("kill", rank=1):
            dist.barrier()
    except RuntimeError:
        {handler}
    finally:
        dist.barrier()
else:
    assert saved.exists()
"""


def test_a_script_in_a_dying_job_calls_its_exit_handlers(rankwise_command):
    write("train.py", DYING.format(handler="raise"))
    code, output = rankwise_command("rankwise train.py")
    assert code == 0 and "survived 1 of 1 point" in output, output


def test_a_slip_in_the_handler_of_a_lost_peer_is_found_behind_a_finally():
    failure = failure_of(write("train.py", DYING.format(handler="undefined")))
    assert (failure.kind, failure.blamed) == ("error", (0,)), failure
    assert "NameError" in str(failure)


@pytest.mark.parametrize("ending", ["sys.exit()", "sys.exit(0)", "os._exit(0)"])
def test_exit_code_0_is_a_pass(ending):
    script = write("train.py", f"dist.barrier(); print('before'); {ending}; print('after')")
    assert outputs_of(script, ranks=1) == ["before\n"]


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ("sys.exit(3)", "error"),
        ("sys.exit('no data')", "error"),
        ("os._exit(3)", "crash"),
        ("sys.exit(0)", "deadlock"),
    ],
)
def test_any_other_ending_of_one_rank_is_named(ending, kind):
    failure = failure_of(write("train.py", f"if rank == 1: {ending}\ndist.barrier()"))
    assert (failure.kind, failure.blamed) == (kind, (1,)), failure
    assert "train.py" in str(failure)


@pytest.mark.slow
def test_spawned_ranks_have_hash_seeds_of_their_own():
    script = write("train.py", "print(os.environ.get('PYTHONHASHSEED'), hash('bucket'))")
    lines = [output.split() for output in outputs_of(script, start="spawn")]
    assert lines[0][1] != lines[1][1]
    for hash_seed, value in lines:
        plain = [sys.executable, "-c", "print(hash('bucket'))"]
        shown = subprocess.check_output(plain, env={**os.environ, "PYTHONHASHSEED": hash_seed})
        assert shown.decode().strip() == value


def test_the_command_sweeps_the_rank_counts_and_its_failure_can_be_pasted(rankwise_command):
    write("train.py", UNEVEN)
    code, output = rankwise_command("rankwise --ranks 1-3 --seed=5 train.py --ranks 'a b'")
    assert code == 1, output
    assert "[rank 1] gathered --ranks a b\n" in output
    assert "mismatch: ranks disagree on collective #1" in output and "train.py:7" in output
    *_, sizes, letters, _, last = output.splitlines()
    assert sizes.split() == ["ranks", "1", "2", "3"]
    assert letters.split() == ["train.py", ".", ".", "F", "smallest", "failing:", "3"]
    assert last == "reproduce: rankwise --ranks=3 --seed=5 train.py --ranks 'a b'"
    assert rankwise_command(last.removeprefix("reproduce: "))[0] == 1


def test_the_command_leaves_out_counts_that_the_nodes_do_not_divide(rankwise_command):
    write("train.py", UNEVEN)
    code, output = rankwise_command("rankwise --ranks=2,3 --nodes=2 --trace=traces -m train")
    assert (code, output.splitlines()[-1].split()) == (0, ["train", ".", "s"]), output
    events = json.loads(Path("traces/train-2ranks.json").read_text())["traceEvents"]
    assert any(event["name"].startswith("all_gather") for event in events)


def test_a_script_is_swept_with_injected_faults_and_one_can_be_replayed(rankwise_command):
    body = """
        import pathlib, rankwise
        state = pathlib.Path("state")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            state.write_text("old")
            with rankwise.inject("kill"):
                state.with_name(sys.argv[1]).write_text("new")
                state.with_name(sys.argv[1]).replace(state)
        assert state.read_text() in ("old", "new")
        print("whole")
    """
    write("save.py", body)
    assert outputs_of("save.py", "temporary", ranks=1) == ["whole\n"]
    code, output = rankwise_command("rankwise --ranks=1 save.py state")
    command = "rankwise --ranks=1 --fault=0:2 save.py state"
    assert (code, output.splitlines()[-1]) == (1, f"reproduce: {command}"), output
    assert rankwise_command(command)[0] == 1
    assert rankwise_command(command.replace("0:2", "0:1"))[0] == 0


def test_the_command_says_when_it_had_nothing_to_check(rankwise_command):
    write("alone.py", "print('hello')", start="")
    code, output = rankwise_command("rankwise --fault=0:1 alone.py")
    assert code == 0 and "no rank made a process group" in output
    assert "--fault did nothing" in output
    assert "no rank made" not in rankwise_command(f"rankwise {write('train.py', '')}")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a script"),
        ("tran.py", "there is no script 'tran.py'"),
        ("python train.py", "Leave out python"),
        (".", ". is a folder"),
        ("-m nothing.train", "there is no module 'nothing.train'"),
        ("-m train.py", "Leave out -m"),
        ("--ranks=0 train.py", "--ranks=0: 0 is not a rank count"),
        ("--ranks=1-99999999999 train.py", "more than the limit of 64"),
        ("--ranks=3 --nodes=2 train.py", "3 ranks cannot be split evenly over 2 nodes"),
        ("--backend=threads train.py", "a script cannot run on thread ranks"),
        ("--trace=train.py train.py", "--trace=train.py: File exists"),
        ("--rank-seed=1 train.py", "there is no option --rank-seed. Use --seed."),
        ("--nproc_per_node 2 train.py", "Use --ranks."),
        ("--steps=2 train.py", "The script's own options go after its name."),
    ],
)
def test_bad_usage_exits_with_2(rankwise_command, line, message):
    write("train.py", "")
    code, output = rankwise_command(f"rankwise {line}")
    assert code == 2 and message in output, output


def test_the_help_has_each_option_that_fits_a_script():
    shown = arguments.make_parser().format_help().split()
    for option in OPTIONS.values():
        assert (arguments.flag_of(option) in shown) == (option.for_scripts and option.has_flag)


def assert_ended(lines):
    for line in lines:
        with pytest.raises(ProcessLookupError):
            os.kill(int(line.split()[-1]), 0)


def test_output_is_live_and_ctrl_c_shows_where_the_ranks_were_and_ends_them(
    rankwise_command, monkeypatch
):
    write("train.py", PAUSING, start="")
    lines = []

    class Terminal(io.TextIOWrapper):
        def write(self, text):
            lines.extend(line for line in text.splitlines() if line.startswith("[rank"))
            if len(lines) == 2:
                raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdout", Terminal(io.BytesIO()))
    code, output = rankwise_command("rankwise train.py")
    assert code == 130 and "rankwise: interrupted" in output and "train.py" in output, output
    assert_ended(lines)


@pytest.mark.slow
def test_the_command_in_a_process_of_its_own_ends_cleanly_on_sigint(tmp_path):
    write("train.py", PAUSING, start="")
    write("numpy.py", "raise ImportError('this is for the script alone')", start="")
    words = [sys.executable, "-m", "rankwise", "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        words,
        env=environment(tmp_path),
        text=True,
        # A shell leaves SIGINT ignored in what it runs in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
            assert sorted(line[:8] for line in lines[1:]) == ["[rank 0]", "[rank 1]"], lines
            process.send_signal(signal.SIGINT)
            rest = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in rest, rest
    assert "rankwise: interrupted" in rest and "train.py" in rest
    assert_ended(lines[1:])
