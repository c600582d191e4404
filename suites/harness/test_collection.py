"""Ids, options and bad input. Nothing here starts a rank, so pytest runs in this process."""

import pytest
from expecttest import assert_expected_inline

# pytester unloads the modules that a run imports, and these must not be imported twice.
import rankwise.launch.testcase

needs_native_toml = pytest.mark.skipif(pytest.version_tuple < (9,), reason="new in pytest 9")

MARKED = """
import pytest, rankwise

@pytest.mark.ranks
def test_bare(): ...

@pytest.mark.ranks(1, 4, only=True)
def test_only(): ...

@pytest.mark.ranks(3, backend=["threads", "nccl"])
@pytest.mark.parametrize("x", ["a"])
def test_named(x): ...

class TestPorted(rankwise.RankTestCase):
    @property
    def world_size(self):
        return 3

    def test_method(self): ...
"""


def ids(pytester, *arguments):
    result = pytester.runpytest("--collect-only", "-q", *arguments)
    assert result.ret == 0, result.stdout.str() + result.stderr.str()
    return " ".join(line.partition("::")[2] for line in result.outlines if "::" in line)


def refusal(pytester, *arguments):
    result = pytester.runpytest("--collect-only", "-q", *arguments)
    assert result.ret in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERRUPTED)
    if result.ret == pytest.ExitCode.USAGE_ERROR:
        return result.stderr.str().strip()
    body = result.stdout.str().partition("ERROR collecting")[2].partition("\n")[2]
    return body.partition("\n===")[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            [],
            "test_bare[gloo-2ranks] test_only[gloo-1ranks] test_only[gloo-4ranks] "
            "test_named[a-threads-3ranks] test_named[a-nccl-3ranks] "
            "TestPorted::test_method[gloo-3ranks]",
        ),
        (
            ["--ranks=1, 2", "--rank-backend=GLOO"],
            "test_bare[gloo-1ranks] test_bare[gloo-2ranks] test_only[gloo-1ranks] "
            "TestPorted::test_method[gloo-1ranks] TestPorted::test_method[gloo-2ranks]",
        ),
        (
            ["--ranks=2", "--rank-backend=threads", "-m", "ranks"],
            "test_bare[threads-2ranks] test_named[a-threads-2ranks] "
            "TestPorted::test_method[threads-2ranks]",
        ),
        (
            ["-orank_backend=gloo", "-oranks=5", "--ranks=3-4", "-k", "named or only"],
            "test_only[gloo-4ranks] test_named[a-threads-3ranks] test_named[a-threads-4ranks] "
            "test_named[a-nccl-3ranks] test_named[a-nccl-4ranks]",
        ),
        (["--ranks=65", "-orank_max_processes=65", "-k", "bare"], "test_bare[gloo-65ranks]"),
    ],
)
def test_an_item_for_each_size_and_backend(pytester, arguments, expected):
    pytester.makepyfile(MARKED)
    assert ids(pytester, *arguments) == expected


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pytest.ini", "[pytest]\nranks = 1,\n  3\nrank_backend = Threads\nrank_timeout = 2.5\n"),
        pytest.param(
            "pyproject.toml",
            '[tool.pytest]\nranks = [1, 3]\nrank_backend = ["threads"]\nrank_seed = 4',
            marks=needs_native_toml,
        ),
        pytest.param(
            "pytest.toml",
            "[pytest]\nranks = '1,3'\nrank_backend = 'threads'\nrank_reuse = 'true'",
            marks=needs_native_toml,
        ),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\nranks = [1, 3]\nrank_backend = ["threads"]\nrank_reuse = true',
        ),
        ("pyproject.toml", '[tool.pytest.ini_options]\nranks = "1 3"\nrank_backend = "threads"'),
    ],
)
def test_ini_keys_as_people_write_them(pytester, file, text):
    pytester.makepyfile(MARKED)
    (pytester.path / file).write_text(text)
    assert ids(pytester, "-k", "bare") == "test_bare[threads-1ranks] test_bare[threads-3ranks]"


def test_the_closest_marker_wins(pytester):
    pytester.makepyfile("""
        import pytest
        pytestmark = pytest.mark.ranks(1)
        def test_module(): ...
        @pytest.mark.ranks(3)
        class TestClass:
            def test_class(self): ...
            @pytest.mark.ranks(4)
            def test_own(self): ...
    """)
    assert ids(pytester) == (
        "test_module[gloo-1ranks] TestClass::test_class[gloo-3ranks] TestClass::test_own[gloo-4ranks]"
    )


def test_bad_options(pytester):
    options = [
        *("--ranks=4-2", "--ranks=0", "--ranks=two", "--ranks=", "--ranks=1-99999999999"),
        *("--rank-backend=glo", "--rank-device=gpu", "--rank-timeout=0", "--rank-timeout=5m"),
        *("--rank-seed=x", "--rank-schedules=0", "-orank_max_threads=lots"),
    ]
    assert_expected_inline(
        "\n".join(refusal(pytester, option) for option in options),
        """\
ERROR: --ranks=4-2: the range 4-2 runs backwards. Write 2-4.
ERROR: --ranks=0: 0 is not a rank count. Use 1 or more.
ERROR: --ranks=two: 'two' is not a rank count. Write counts like 3, 1,2,4 or 1-8.
ERROR: --ranks=: '' is not a rank count. Write counts like 3, 1,2,4 or 1-8.
ERROR: --ranks=1-99999999999: 99999999999 thread ranks are more than the limit of 4096. For ranked tests under pytest, the ini key rank_max_threads raises it.
ERROR: --rank-backend=glo: 'glo' is not a backend. Use gloo, threads, nccl or nccl-only.
ERROR: --rank-device=gpu: 'gpu' is not a device. Use cpu, sim or cuda.
ERROR: --rank-timeout=0: 0.0 is not a timeout. Use a number of seconds above 0.
ERROR: --rank-timeout=5m: '5m' is not a timeout. Use a number of seconds above 0.
ERROR: --rank-seed=x: 'x' is not a seed. Use a whole number.
ERROR: --rank-schedules=0: '0' is not a count. Use a whole number from 1 up.
ERROR: the ini key rank_max_threads = lots: 'lots' is not a count. Use a whole number from 1 up.""",
    )


def test_bad_markers(pytester):
    refusals = []
    for arguments in ("0", '"2"', "[1, 2]", "2, size=2", "backend='mpi'", "only='yes'", "65"):
        pytester.makepyfile(f"import pytest\n@pytest.mark.ranks({arguments})\ndef test_it(): ...")
        refusals.append(refusal(pytester))
    assert_expected_inline(
        "\n".join(refusals),
        """\
test_it: @pytest.mark.ranks(0): 0 is not a rank count. Use 1 or more.
test_it: @pytest.mark.ranks('2'): '2' is not a rank count. Write 2, without quotes.
test_it: @pytest.mark.ranks([1, 2]): [1, 2] is not a rank count. Give each count by itself, as in ranks(1, 2) or ranks(*sizes).
test_it: @pytest.mark.ranks(2, size=2): there is no keyword 'size'. Give rank counts by position, as in ranks(1, 2), and any of backend, device, timeout, only, init, nodes, start, check by name.
test_it: @pytest.mark.ranks(backend='mpi'): 'mpi' is not a backend. Use gloo, threads, nccl or nccl-only.
test_it: @pytest.mark.ranks(only='yes'): only='yes' is not a switch. Use True or False.
test_it: @pytest.mark.ranks(65): 65 process ranks are more than the limit of 64. Use the threads backend. For ranked tests under pytest, the ini key rank_max_processes raises it.""",
    )


def test_tests_that_cannot_be_ranked(pytester):
    refusals = []
    for source in (
        "@pytest.mark.ranks\n@pytest.mark.parametrize('rank', [8])\ndef test_lora(rank): ...",
        "@pytest.mark.ranks\nclass TestOld(unittest.TestCase):\n def test_it(self): ...",
        "class TestNew(rankwise.RankTestCase):\n @pytest.mark.ranks\n def test_it(self): ...",
        "class TestNew(rankwise.RankTestCase):\n ranks = 0\n def test_it(self): ...",
    ):
        pytester.makepyfile(f"import pytest, rankwise, unittest\n{source}")
        refusals.append(refusal(pytester))
    assert_expected_inline(
        "\n".join(refusals),
        """\
test_lora is parametrised over 'rank', which a ranked test gets from rankwise. Rename the parameter (to lora_rank, say); give sizes in ranks(1, 2).
TestOld is a unittest.TestCase, which @pytest.mark.ranks cannot run. Derive it from rankwise.RankTestCase, and set `ranks = (1, 2)` on it.
TestNew is a RankTestCase, so it takes no marker. Set `ranks = (1, 2)` on it.
TestNew: 0 is not a rank count. Use 1 or more.""",
    )


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="this pytest makes it an xfail")
def test_a_generator_is_refused(pytester):
    pytester.makepyfile("import pytest\n@pytest.mark.ranks\ndef test_generator(): yield")
    expected = "'yield' keyword is allowed in fixtures, but not in tests (test_generator)"
    assert refusal(pytester) == expected


def test_once_goes_below_the_fixture():
    with pytest.raises(TypeError, match="Put it below"):
        rankwise.once(pytest.fixture(lambda: 1))
