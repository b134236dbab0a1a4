"""The contract of `test_contract.py` for prompts with images, and what a drafter sees of them."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from draftloop.check.drafters import Knowing, Useless
from draftloop.data.recorder import answer, reread
from draftloop.drafters.kinds import KINDS
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from draftloop.models.vision.prompts import images_of
from tests import tiny
from tests.models.test_contract import CountingStarts, alone, bits
from tests.vision import FAMILIES, PLACEHOLDER, asking, encode, picture, write_vision_target

SEEDED = tiny.greedy(20, logprobs=2, temperature=1.5, seed=1, logit_bias={PLACEHOLDER: -100})
WIDE, TALL = picture(0, 90, 30), picture(1, 30, 40)
CHATS = [asking(WIDE, "What is it?")], [asking("Compare ", TALL, " with ", WIDE, " in a word.")]
SHOWN = [WIDE], [TALL, WIDE]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}

families = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def load(vision_folders):
    return cache(lambda family: tiny.load(vision_folders(family)))


def seen_by_drafters(requests):
    return [[token for token in request.text if token != PLACEHOLDER] for request in requests]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"tuned": tuned}) for family in FAMILIES for tuned in (True, False)),
        ("idefics3", {"mm_processor_kwargs": {"do_image_splitting": False}}),
        ("gemma3", {"mm_processor_kwargs": CROPS}),
    ],
)
@torch.no_grad()
def test_it_gives_the_tokens_and_logprobs_of_transformers(vision_folders, family, settings):
    target = tiny.load(folder := vision_folders(family), **settings)
    processor, options = AutoProcessor.from_pretrained(folder), settings.get("mm_processor_kwargs")
    theirs = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    sampling = replace(SEEDED, prompt_logprobs=0)
    requests = tiny.run(target, [encode(target, *x) for x in CHATS], sampling, prefill_rows=25)
    for request, [turn], shown in zip(requests, CHATS, SHOWN, strict=True):
        parts = [x if x["type"] == "text" else {"type": "image"} for x in turn["content"]]
        text = processor.apply_chat_template([turn | {"content": parts}])
        inputs = processor(text=[text], images=[shown], return_tensors="pt", **options or {})
        assert inputs["input_ids"][0].tolist() == request.text[: request.prompt_length]
        given = {name: x for name, x in inputs.items() if name.startswith("pixel")}
        tokens = torch.tensor([request.text[:-1]])
        if family == "gemma3":
            given["token_type_ids"] = (tokens == PLACEHOLDER).long()
        logits = theirs(input_ids=tokens, **given).logits[0]
        expected = logits.log_softmax(1)[range(len(logits)), request.text[1:]]
        found = torch.tensor([x.logprob for x in request.prompt_logprobs + request.logprobs])
        torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


@families
def test_no_draft_tree_batch_chunk_or_pre_emption_changes_a_bit(load, family):
    target = load(family)
    prompts = [encode(target, *chat) for chat in CHATS]
    plain = alone(target, prompts, SEEDED)
    knowing = CountingStarts(target, seen_by_drafters(plain))
    pages = sum(-(-len(prompt) // 16) for prompt in prompts) + 1  # both start, and then outgrow it
    tight = {"kv_gib": tiny.gib(target, pages), "prefix_gib": 0}
    right = tiny.run(
        target, prompts, SEEDED, Knowing(target, knowing._texts), budget=8, prefill_rows=7
    )
    wrong = tiny.run(target, prompts, SEEDED, Useless(target), budget=9)
    evicted = tiny.run(target, prompts, SEEDED, knowing, budget=2, **tight)
    assert bits(right) == bits(wrong) == bits(evicted) == bits(plain)
    assert all(max(request.accepted) > 1 for request in right) and knowing.starts > len(prompts)


@families
def test_a_cached_prefix_is_of_the_same_picture_and_changes_no_bit(load, family):
    target = load(family)
    engine = Engine(target, EngineConfig())
    asked = [(picture(2), "Why?" * 5), (picture(3), "Why?" * 5), (picture(2), "Who?" * 5)]
    prompts = [encode(target, asking(*parts)) for parts in asked]
    assert prompts[0] == prompts[1]  # their tokens
    found = [tiny.finish(engine, prompt, SEEDED) for prompt in prompts]
    assert [request.reused > 0 for request in found] == [False, False, True]
    assert bits(found) == bits(alone(target, prompts, SEEDED))
    assert found[0].logprobs != found[1].logprobs


@families
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_text_that_spells_the_image_token_stays_text(load, family, role):
    target, spelled = load(family), "<image> <start_of_image>"
    turns = [asking(TALL, "a"), {"role": role, "content": spelled}, asking("b")]
    prompt = encode(target, *turns)
    assert prompt.count(PLACEHOLDER) == images_of(prompt)[0].positions
    assert spelled in target.source.decode(prompt)  # which leaves out special tokens
    assert PLACEHOLDER not in encode(target, *turns[1:])


@families
def test_a_sample_has_no_image_position_and_is_computed_again_only_with_the_pixels(load, family):
    target = load(family)
    engine, prompt = Engine(target, EngineConfig()), encode(target, *CHATS[1])
    [(_, sample)] = answer(engine, [prompt], SEEDED, (1,))
    assert sample.text[: sample.prompt_length] == [x for x in prompt if x != PLACEHOLDER]
    assert (len(sample.taps), len(sample.hidden)) == (len(sample.text) - 1, SEEDED.max_tokens)
    text = prompt + sample.text[sample.prompt_length :]
    [again] = reread(Engine(target, EngineConfig()), [(text, len(prompt))], (1,))
    assert again.text == sample.text
    assert torch.equal(again.taps, sample.taps) and torch.equal(again.hidden, sample.hidden)
    with pytest.raises(UserError, match="not its pixels"):
        list(reread(engine, [([*text], len(prompt))], (1,)))


@pytest.mark.parametrize(
    "kind", ["lookup", "suffix", "recycle", "lookahead", "eagle3", "sparse", "ppd"]
)
def test_a_drafter_is_never_shown_a_placeholder(load, kind):
    target = load("idefics3")
    options = {"transfer_layers": 0} if kind == "ppd" else {}  # embedded rows, as an image's are
    drafter, shown = KINDS[kind](target, KINDS[kind].Config(**options)), set()
    drafter.pack(target.kernels)
    observe = drafter.observe

    def watching(states, verified):
        shown.update(*(news.text for news in verified))
        observe(states, verified)

    drafter.observe, prompts = watching, [encode(target, *chat) for chat in CHATS]
    drafted = tiny.run(target, prompts, SEEDED, drafter, budget=4)
    assert bits(drafted) == bits(alone(target, prompts, SEEDED))
    assert shown and PLACEHOLDER not in shown


def test_a_model_that_takes_no_images_says_why(target, vision_folders, tmp_path):
    bare = tiny.load(tiny.write_target(tmp_path, kind="gemma3", num_hidden_layers=1))
    off = tiny.load(vision_folders("gemma3"), max_images=0)
    causes = {target: "a text model", bare: "no preprocessor_config", off: "max_images is 0"}
    for model, cause in causes.items():
        with pytest.raises(UserError, match=f"takes no images: .*{cause}"):
            encode(model, *CHATS[0])


@pytest.mark.parametrize("options", [{"tiles": 1}, {"size": "large"}])
def test_wrong_processor_options_are_refused_at_load(vision_folders, options):
    with pytest.raises(UserError, match=r"engine\.mm_processor_kwargs"):
        tiny.load(vision_folders("idefics3"), mm_processor_kwargs=options).load()


def test_an_encoder_that_lacks_weights_is_refused(tmp_path):
    file = write_vision_target(tmp_path, "idefics3") / "config.json"
    config = json.loads(file.read_text())
    config["vision_config"]["num_hidden_layers"] += 1
    file.write_text(json.dumps(config))
    with pytest.raises(UserError, match="image encoder: the weights lack"):
        tiny.load(tmp_path).load()
