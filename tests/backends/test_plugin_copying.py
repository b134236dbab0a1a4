"""The plugin's drafting with copying, on tensors laid out as vLLM's are."""

import tomllib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from draftloop_vllm.chain import Requests, copying_logits, shard_logits
from draftloop_vllm.copying import CHAIN_EXTRAS, COPY_WINDOW, Vocabulary
from draftloop_vllm.refusals import CannotCopy, check_head, version_refusal
from hypothesis import given
from hypothesis import strategies as st

from draftloop.drafters.parts.tree_policy import Growth, Search, State
from draftloop.drafters.tree import Budget
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.portable.fitting import as_served
from tests.engine.graphed import Tape

VOCAB, CHAIN = 259, 4
TOKENS = st.integers(0, VOCAB - 1) | st.integers(96, 99)


@pytest.fixture(scope="module")
def drafter(checkpoint, target):
    return load_drafter(checkpoint, target)


def requests_of(history, lengths, slots, chains, step):
    parts = (torch.tensor(x, dtype=torch.int32) for x in (history, lengths))
    return Requests(*parts, *map(torch.tensor, (slots, chains, step)))


@torch.no_grad()
def plugin_logits(head, requests, outputs):
    """As the speculator computes them, with the target's head in two shards."""
    hidden, table = head.norm(outputs), head.table()

    def score(tokens):
        first = shard_logits(hidden, tokens, table[:128], 0, 128)
        return first + shard_logits(hidden, tokens, table[128:], 128, VOCAB)

    vocabulary = Vocabulary.of(head.d2t + torch.arange(len(head.d2t)), VOCAB)
    return copying_logits(requests, vocabulary, head.logits(hidden), head.copy_head(hidden), score)


def outputs_for(rows, seed=0):
    return torch.randn(rows, 32, generator=torch.Generator().manual_seed(seed))


@given(
    st.lists(st.lists(TOKENS, min_size=30, max_size=30), min_size=3, max_size=3),
    st.lists(st.integers(1, 30), min_size=3, max_size=3),
    st.permutations([0, 1, 2, -1]),
    st.lists(st.lists(TOKENS, min_size=CHAIN, max_size=CHAIN), min_size=4, max_size=4),
    st.integers(0, CHAIN - 1),
)
def test_each_request_is_scored_on_its_own_text_alone_as_our_engine_scores_it(
    drafter, history, lengths, slots, chains, step
):
    """Beyond its text, a slot holds an earlier request's, and a chain the step's before."""
    head, outputs = drafter.head, outputs_for(4, step)
    found = plugin_logits(head, requests_of(history, lengths, slots, chains, step), outputs)
    for slot, chain, output, logits in zip(slots, chains, outputs, found, strict=True):
        if slot < 0:
            assert (logits > -1e3).nonzero()[:, 0].tolist() == head.vocabulary.tolist()
            continue
        columns = head.columns([np.array(history[slot][: lengths[slot]] + chain[:step])])
        expected = torch.zeros(VOCAB)
        expected[columns.tokens] = head.score(output[None], [(columns, 1)])[0][0].softmax(0)
        torch.testing.assert_close(logits.softmax(0), expected)


def test_the_gate_keeps_to_the_plugins_window_and_its_limit_on_extras(drafter, target):
    served = as_served(drafter, CHAIN, copies=True)
    served.pack(target.kernels)
    strangers = np.setdiff1d(np.arange(VOCAB), drafter.vocabulary)
    filler = np.resize(strangers[2:], COPY_WINDOW)
    assert len(set(filler)) > CHAIN_EXTRAS
    text = [*strangers[:2].tolist(), *filler.tolist(), int(strangers[0])]
    requests = requests_of([text], [len(text)], [0] * 8, [[0] * CHAIN] * 8, 0)
    logits = plugin_logits(drafter.head, requests, outputs := outputs_for(8))
    assert ((logits > -1e3).sum(1) == len(drafter.vocabulary) + CHAIN_EXTRAS).all()
    searches = [Search(State(np.array(text)), Growth(Budget(1), 0), {})] * 8
    tokens, shares = zip(*served.head.likeliest(searches, outputs), strict=True)
    assert np.ravel(tokens).tolist() == logits.argmax(1).tolist()
    torch.testing.assert_close(
        torch.cat(shares)[:, 0], logits.softmax(1).amax(1), atol=0.02, rtol=0
    )


@torch.no_grad()
def test_drafting_with_copying_reads_nothing_back_to_the_host(drafter):
    """A tape refuses any read, and replays only tensor operations, as a CUDA graph does."""
    requests = requests_of([[0] * 9] * 2, [0, 0], [-1, -1], [[0] * CHAIN] * 2, 0)
    draft = partial(plugin_logits, drafter.head, requests, outputs_for(2))
    replay, padded = Tape()(draft), draft()
    later = [[7, 8, 9, 7, 8, 1, 1, 1, 1], [*range(200, 209)]], [4, 9], [1, 0], [[8] * CHAIN] * 2, 1
    for buffer, new in zip(requests, requests_of(*later), strict=True):
        buffer.copy_(new)
    assert torch.equal(replay(), draft()) and not torch.equal(draft(), padded)
    with pytest.raises(AssertionError, match="reads a value"):
        Tape()(lambda: draft().max().item())


def test_no_shape_depends_on_a_value_and_the_logits_keep_the_heads_type():
    """Tensors on the meta device have no values, and mix with no tensor of the host."""
    with torch.device("meta"):
        requests = requests_of([[0] * 9] * 3, [0] * 3, [0, 1], [[0] * CHAIN] * 2, 0)
        sizes = (2, 32), (2, 64), (2, 7), (VOCAB, 32)
        hidden, common, bonuses, table = (torch.empty(x, dtype=torch.bfloat16) for x in sizes)
        tokens = torch.arange(64)
    score = partial(shard_logits, hidden, rows=table, first=0, end=VOCAB)
    logits = copying_logits(requests, Vocabulary.of(tokens, VOCAB), common, bonuses, score)
    assert (logits.shape, logits.dtype, logits.is_meta) == ((2, VOCAB), torch.bfloat16, True)


def test_an_id_that_is_no_token_is_no_candidate():
    requests = requests_of([[5, VOCAB, -7, 6]], [4], [0], [[0]], 0)
    assert requests.texts(VOCAB).tolist() == [[-1, 5, -1, -1, 6]]


def test_an_untested_vllm_and_a_packed_head_are_refused_with_the_plain_export():
    assert not any(map(version_refusal, ["0.36.0", "0.36.2+cu130"]))
    for version in "0.35.1", "0.37.0", "0.360.0", "0.36.1.dev7+g1":
        assert f"this is {version}" in str(version_refusal(version))
    head = partial(SimpleNamespace, shard_indices=None)
    check_head(head(weight=torch.zeros(4, 32)), 32)
    for weight in None, torch.zeros(4, 32, dtype=torch.float8_e4m3fn), torch.zeros(32, 4):
        with pytest.raises(CannotCopy, match=r"lm_head.*export champion DIR --format vllm"):
            check_head(head(weight=weight), 32)


def test_the_sdist_holds_each_linked_file_in_place_of_its_link():
    plugin = Path(__file__).parents[2] / "plugin"
    build = tomllib.loads((plugin / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    sdist = build["targets"]["sdist"]
    links = {str(x.relative_to(plugin)): x.resolve() for x in plugin.rglob("*") if x.is_symlink()}
    assert {name: (plugin / x).resolve() for x, name in sdist["force-include"].items()} == links
    assert sdist["exclude"] == [f"/{name}" for name in links]
