"""The command's options are pytest's, less their prefix. Nothing here imports torch."""

import argparse
import math
import re
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankwise.launch.options import OPTIONS, Option, Options
from rankwise.launch.settings import SettingError

_DESCRIPTION = """\
Run a PyTorch distributed script on N ranks, as torchrun would. If the ranks
disagree on a collective, deadlock, crash or raise, name the rank and the line
at fault. The script needs no edit."""
_EPILOG = """\
examples:
  rankwise train.py --steps=2             two ranks; our options go first
  rankwise --ranks=1-4 train.py           at each count, with a grid at the end
  rankwise --ranks=4 --nodes=2 train.py   on two pretend machines
  rankwise --virtual-gpus=2 train.py      cuda and nccl, with no GPU
  rankwise -m package.train               a module

Ctrl-C shows where each rank was. The exit code is 0 if every rank count
passes, 1 if one fails, and 2 for bad usage."""
# By field of `Options`, where pytest's words do not fit a script.
_HELP = {
    "size_ranges": "run the script at each of these rank counts, such as 3, 1,2,4 or 1-8 "
    "(default: 2)",
    "default_backends": "nccl leases a real GPU for each rank (default: gloo, which leases none). "
    "The script still makes its own group.",
    "device": "sim adds the simulated device, and cuda leases real GPUs for the ranks to share",
    "timeout": "fail a rank count that runs this long (default: no limit)",
    "seed": "seeds torch, numpy and random, differently on each rank (default: 0)",
    "trace": "write the calls of each rank count there, as a Chrome trace for Perfetto",
}
_FIXES = {"nproc-per-node": "Use --ranks.", "nnodes": "Use --nodes.", "standalone": "Leave it out."}

_OFFERED = {name: each for name, each in OPTIONS.items() if each.has_flag and each.for_scripts}


class Asked(NamedTuple):
    """A command line, read."""

    options: Options
    typed: dict[str, str]  # each option as one word, by its field
    script: Sequence[str]  # what would follow `python`

    def reproduce(self, **replaced: object) -> str:
        """The same command, with these fields set."""
        words = {name: f"{flag_of(OPTIONS[name])}={value}" for name, value in replaced.items()}
        words |= {name: word for name, word in self.typed.items() if name not in replaced}
        return shlex.join(["rankwise", *words.values(), *self.script])


def flag_of(option: Option) -> str:
    return re.sub("^--rank-", "--", option.flag)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rankwise",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name, option in _OFFERED.items():
        kind: dict[str, Any] = {"action": "store_const", "const": "true"}
        if option.metavar:
            kind = {"metavar": option.metavar}
        parser.add_argument(flag_of(option), dest=name, help=_HELP.get(name, option.help), **kind)
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> Asked:
    """Exits with code 2 for bad usage."""
    given, unknown = parser.parse_known_args(words)
    if unknown:
        parser.error(_about_unknown(unknown[0].partition("=")[0]))
    script = given.script[1:] if given.script[:1] == ["--"] else given.script
    if not script:
        parser.error("name a script, as in: rankwise --ranks=2 train.py")
    values: dict[str, Any] = {"timeout": math.inf}
    typed = {}
    for name, option in _OFFERED.items():
        text = getattr(given, name)
        if text is None:
            continue
        typed[name] = f"{flag_of(option)}={text}" if option.metavar else flag_of(option)
        try:
            values[name] = option.value_of(text)
        except SettingError as error:
            parser.error(f"{typed[name]}: {error}")
    return Asked(Options(**values), typed, ["-m", *script] if given.m else script)


def _about_unknown(flag: str) -> str:
    fixes = {f"--{name}": fix for name, fix in _FIXES.items()}
    fixes |= {option.flag: f"Use {flag_of(option)}." for option in _OFFERED.values()}
    otherwise = "See rankwise --help. The script's own options go after its name."
    return f"there is no option {flag}. {fixes.get(flag.replace('_', '-'), otherwise)}"
