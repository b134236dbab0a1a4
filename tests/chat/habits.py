"""Tokenizers of several styles, and chat templates that are put together from habits."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftloop.models.source import Source

SPECIAL = ["<|start|>", "<|stop|>", "</s>", "<|unused|>"]
UNFLAGGED = ["[TOOLS]", "<think>", "</think>", "<|role|>"]  # markup, but not flagged as special
VOCABULARY = ["<table>", "harbour"]  # added, but no markup
STYLES = ["bytes", "metaspace", "legacy", "unigram"]


class Words(Source):
    """A source with a tokenizer and no weights."""

    def __init__(self, style="bytes", template=None):
        self.name, self.tokenizer = style, _tokenizer(style)
        self.tokenizer.chat_template = template

    def text(self, tokens):
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def controls(self, tokens):
        pieces = self.tokenizer.convert_ids_to_tokens(tokens)
        return [piece for piece in pieces if piece in SPECIAL + UNFLAGGED]

    def reference(self, messages, tools=None):
        return self.tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, return_dict=False
        )


def _tokenizer(style):
    if style == "bytes":
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        inner = Tokenizer(
            models.BPE({x: at for at, x in enumerate([*letters, "hi"])}, [("h", "i")])
        )
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
    else:
        pieces = ["<unk>", "</s>", "▁", "▁a", *map(chr, range(33, 127))]
        pieces += [f"<0x{byte:02X}>" for byte in range(256)]
        if style == "unigram":  # its own vocabulary can spell `</s>`
            model = models.Unigram([(x, -1.0) for x in pieces], 0, byte_fallback=True)
        else:
            vocab = {x: at for at, x in enumerate(pieces)}
            model = models.BPE(vocab, [("▁", "a")], byte_fallback=True)
        inner = Tokenizer(model)
        if style == "legacy":
            spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            inner.normalizer = normalizers.Sequence(spaces)
        else:
            inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence(steps)
    strips = style == "metaspace"  # as Phi-3's tokens do
    inner.add_special_tokens([AddedToken(x, normalized=False, rstrip=strips) for x in SPECIAL])
    inner.add_tokens([AddedToken(x, normalized=False) for x in UNFLAGGED + VOCABULARY])
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


def _refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not like this') }}}}{{% endif %}}"


def _skips(condition):
    return f"{{% if {condition} %}}{{% continue %}}{{% endif %}}"


# What each habit does before it writes the turn `m`.
_CHECKS = {
    "refuses system": _refuses("m.role == 'system'"),
    "drops system": _skips("m.role == 'system'"),
    "refuses late system": _refuses("m.role == 'system' and not loop.first"),
    "drops late system": _skips("m.role == 'system' and not loop.first"),
    "drops system when a tool ends": _skips("m.role == 'system' and messages[-1].role == 'tool'"),
    "alternates": _refuses("loop.previtem and loop.previtem.role == m.role"),
    "user first": _refuses(
        "m.role != 'user' and m.role != 'system' "
        "and (loop.first or loop.index == 2 and loop.previtem.role == 'system')"
    ),
    "no user after a tool": _refuses("m.role == 'user' and (loop.previtem or m).role == 'tool'"),
    "refuses results": _refuses("m.role == 'tool'"),
    "drops results": _skips("m.role == 'tool'"),
    "one call": _refuses("(m.tool_calls or []) | length > 1"),
    "ids of nine": _refuses("m.role == 'tool' and m.tool_call_id | length != 9"),
    "crashes on calls": "{% if m.tool_calls %}{{ 1 // 0 }}{% endif %}",
}
HABITS = [
    *_CHECKS,
    *("no tools", "names of tools only", "no calls", "first call only", "drops text beside calls"),
    *("text arguments", "parts", "trims", "no reasoning", "needs descriptions"),
]


def template(*habits):
    def choose(plain, **others):
        return next((x for name, x in others.items() if name.replace("_", " ") in habits), plain)

    tools = choose(
        "{{ t | tojson }}",
        no_tools="",
        names_of_tools_only="{{ t.function.name }}",
        needs_descriptions="{{ t.function.name + t.function.description }}{{ t | tojson }}",
    )
    content = choose(
        "{{ m.content }}",
        parts="{% for part in m.content %}{{ part.text }}{% endfor %}",
        trims="{{ m.content | trim }}",
    )
    beside = choose("true", drops_text_beside_calls="not m.tool_calls")
    reasoning = choose("m.reasoning_content", no_reasoning="false")
    calls = choose("m.tool_calls or []", no_calls="[]", first_call_only="(m.tool_calls or [])[:1]")
    arguments = choose("c.function.arguments | tojson", text_arguments="'' + c.function.arguments")
    return (
        f"{{% if tools %}}[TOOLS]{{% for t in tools %}}{tools}{{% endfor %}}{{% endif %}}"
        "{% for m in messages %}"
        + "".join(_CHECKS.get(habit, "") for habit in habits)
        + "<|start|>{{ m.role }} {{ m.name }}<|role|>"
        f"{{% if {reasoning} %}}<think>{{{{ m.reasoning_content }}}}</think>{{% endif %}}"
        f"{{% if {beside} %}}{content}{{% endif %}}"
        f"{{% for c in {calls} %}}({{{{ c.function.name }}}} {{{{ {arguments} }}}}){{% endfor %}}"
        "<|stop|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|role|>{% endif %}"
    )


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(identity, name="tide", **arguments):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name="tide", description="Gives tides.", key="port"):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: x for k, x in function.items() if x is not None}}
