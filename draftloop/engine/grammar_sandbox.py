"""Tries grammars in a child process, where the kernel stops one that is too costly.

llguidance's own limits do not cover all of its work, a thread cannot be stopped, and a long chain
of references overflows the stack. This module is also the child's program, so it imports no torch.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Any, NamedTuple

from draftloop.engine.json_schema import restate

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MEMORY_MIB = 64  # for all the grammars of one test compile
_LARK = "%lark "
_LONGEST_REASON = 800  # characters
TOO_AMBIGUOUS = "a pattern or a length limit has too many ways to match, so simplify it"
_PLAINLY = {  # llguidance's words, and ours
    "oneOf constraints": "oneOf is supported only where its branches clearly exclude each other",
    "NoExtension": "no text can satisfy it",
    "lexer error": TOO_AMBIGUOUS,
    "Too many items": "too many of its alternatives are open at once, so simplify it",
    "Current row has": "too many of its alternatives are open at once, so simplify it",
}


class Vocabulary(NamedTuple):
    """A tokenizer, in the shape that llguidance's `TokenizerWrapper` reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing would encode a text, and it is off


class Refusal(ValueError):
    """Its arguments are the reason, and the index of the rule at fault."""


class OutOfTime(Exception):
    """A test compile used up its CPU time."""


def json_rule(schema: dict[str, Any] | str) -> str:
    """The rule for a JSON schema. The tabs mark it for `restate`: no other rule has a raw one."""
    return f"%json \t{json.dumps(schema)}\t"


def lark_rule(grammar: str) -> str:
    """The rule for a client's grammar in GBNF or Lark. The child converts it, within its limits."""
    return f"{_LARK}\t{json.dumps(grammar)}\t"


def new_matcher(tokenizer: "LLTokenizer", rule: str) -> "LLMatcher":
    """`rule` is in llguidance's Lark. Raises a ValueError with the reason."""
    from llguidance import LLMatcher, LLParserLimits

    # llguidance would follow forced text to its end, at every step: `(a{9999}){9999}` is 100 MB.
    lark = f'%llguidance {{"no_forcing": true}}\nstart: {rule}'
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults only show now
    if matcher.is_error():
        raise ValueError(reason(matcher.get_error()))
    return matcher


def reason(error: str) -> str:
    """llguidance's error on one line, with the cause first and without its quote of the grammar."""
    error = re.split(r"\n +\d+ \| |\n<non-verbose/>", error)[0]
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    if found := re.search(r"regex parse error:\n(.*)\nerror: ([^\n]*)", error, re.DOTALL):
        error = f"{found[2]}, in the pattern {found[1].rstrip('^ ').strip()}"
    error = " ".join(error.split())
    for theirs, ours in _PLAINLY.items():
        if error.removeprefix("Parser Error: ").startswith(theirs):
            return f"{ours} ({error.partition('. ')[0].partition(';')[0]})"
    return error if len(error) <= _LONGEST_REASON else f"{error[:_LONGEST_REASON]} [cut]"


class Sandbox:
    """Compiles one request's grammars at a time, in a child process.

    The child starts on first use, and ends when this process does.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # of CPU time, so that a busy machine refuses nothing
        self._child: subprocess.Popen[bytes] | None = None
        self._lock, self._closed = threading.Lock(), False

    def run(self, vocabulary: Vocabulary, rules: Sequence[str]) -> list[str]:
        """The rules with their schemas restated, or else a Refusal or OutOfTime."""
        with self._lock:
            try:
                outcome = self._ask(vocabulary, rules)
            except (EOFError, OSError):  # something else killed the child
                outcome = self._ask(vocabulary, rules)
        match outcome:
            case (str(why), int(index)):
                raise Refusal(why, index)
            case signal.SIGPROF:
                raise OutOfTime
            case signal.SIGABRT:
                raise Refusal(f"it takes over {MEMORY_MIB} MiB to compile", 0)
            case int():
                raise Refusal("its references or properties go too deep to compile", 0)
        return list(outcome)

    def close(self) -> None:
        self._closed = True
        with self._lock:
            self._stop()

    def _ask(self, vocabulary: Vocabulary, rules: Sequence[str]) -> Any:
        if self._closed:
            raise RuntimeError("The server is stopping.")
        try:
            if not self._child:
                self._start(vocabulary)
            self._pipe.send((list(rules), self.seconds))
            return self._pipe.recv()
        except BaseException:
            self._stop()
            raise

    def _start(self, vocabulary: Vocabulary) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # one id ends it with its fork, and Ctrl-C misses both
            )
        self._pipe.send(tuple(vocabulary))

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            self._pipe.close()
            with child, suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)


def _try(tokenizer: "LLTokenizer", rules: list[str]) -> list[str] | tuple[str, int]:
    """The restated rules, or why one is refused and its index."""
    restated: list[str] = []
    matchers = []  # kept, since the server will hold them all at once
    for index, rule in enumerate(rules):
        parts, places = rule.split("\t"), dict[str, str]()
        try:
            for at in range(1, len(parts), 2):
                given, is_lark = json.loads(parts[at]), parts[at - 1].endswith(_LARK)
                parts[at] = _nested_lark(given) if is_lark else json.dumps(restate(given, places))
            restated.append("".join(parts))
            matchers.append(new_matcher(tokenizer, restated[-1]))
        except RecursionError:
            return "it is nested too deep", index
        except MemoryError:
            os.abort()  # as llguidance does
        except BaseException as error:  # a panic in Rust is no Exception
            why = str(error)
            words = max((words for words in places if words in why), key=len, default=None)
            return why + (f", at {places[words][:120]}" if words else ""), index
    return restated


def _nested_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    lark = any_to_lark(grammar).lstrip().removeprefix("%llguidance {}")
    if "%llguidance" in lark:  # its options could turn forcing on
        raise ValueError("a grammar cannot set %llguidance options")
    return f"{{\n{lark}\n}}"


def _limit(kind: int, most: int) -> None:
    with suppress(ValueError, OSError):  # the system's own limit is lower, or it has none
        resource.setrlimit(kind, (most, most))


def _serve() -> None:
    """Fork ahead for each test compile. Users' text and its memory end with the fork."""
    import psutil
    from llguidance import LLTokenizer, TokenizerWrapper

    pipe = Connection(sys.stdin.fileno())
    for inherited in signal.SIGCHLD, signal.SIGPROF, signal.SIGPIPE:
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    tokenizer = LLTokenizer(TokenizerWrapper(Vocabulary(*pipe.recv())))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic would quote the grammar in the log
    _limit(resource.RLIMIT_CORE, 0)
    # Half the stack of a thread in the server, which has 2 MiB where there is no limit.
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    _limit(resource.RLIMIT_STACK, (2 << 20 if stack == resource.RLIM_INFINITY else stack) // 2)
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (MEMORY_MIB << 20))
    while os.fork():
        code = os.waitstatus_to_exitcode(os.wait()[1])
        if -code in (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS):
            pipe.send(-code)
        elif code:  # the server has gone, or the fork was killed from outside
            return
    rules, seconds = pipe.recv()
    signal.setitimer(signal.ITIMER_PROF, seconds)
    outcome = _try(tokenizer, rules)
    signal.setitimer(signal.ITIMER_PROF, 0)
    pipe.send(outcome)
    os._exit(0)


if __name__ == "__main__":
    _serve()
