"""Completions and chat completions, in the shapes of vLLM 0.36 and SGLang 1.0."""

import time
import uuid


class Replies:
    """The reply to one request, whole or as chunks."""

    def __init__(self, engine, body, chat, prompt, answer, decode, draft_tokens):
        self.vllm, self.body, self.chat = engine == "vllm", body, chat
        self.prompt, self.answer, self.decode = prompt, answer, decode
        self.choices = range(body.get("n") or 1)
        self.draft_tokens = draft_tokens if len(self.choices) == 1 else 0  # 0: no acceptance
        self.ids = bool(body.get("return_token_ids"))
        kind = "chat.completion.chunk" if body.get("stream") else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex[:16]}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": body["model"],
        }

    def whole(self):
        tokens, ending = self.answer.tokens, self.answer.finish_reason
        text = self.decode(tokens)
        said = {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        choices = [self._choice(n, said, tokens, ending, first=True) for n in self.choices]
        reply = self.head | {"choices": choices, "usage": self._usage()}
        if not self.vllm:
            return reply | self._sglext()
        return reply | self._chat_prompt() | {"metrics": self._metrics()} | self._fingerprint()

    def chunks(self):
        if self.chat:
            for n in self.choices:
                delta = {"role": "assistant", "content": ""}
                role = {"index": n, "delta": delta, "logprobs": None, "finish_reason": None}
                yield self.head | {"choices": [role]} | self._chat_prompt()
        runs = list(self.answer.runs())
        usage = (self.body.get("stream_options") or {}).get("include_usage")
        for at, run in enumerate(runs):
            text, ending = self.decode(run), self.answer.finish_reason
            said = {"delta": {"content": text}} if self.chat else {"text": text}
            for n in self.choices:
                choice = self._choice(n, said, run, ending if at == len(runs) - 1 else None, not at)
                last = choice["finish_reason"] and not usage
                yield self.head | {"choices": [choice]} | (self._fingerprint() if last else {})
        if not self.vllm and (extension := self._sglext()):
            yield self.head | {"choices": []} | extension
        if usage:
            last = self.head | {"choices": [], "usage": self._usage()} | self._fingerprint()
            yield last | ({"metrics": self._metrics()} if self.vllm and self.draft_tokens else {})

    def _choice(self, index, said, tokens, ending, first):
        choice = {"index": index, **said, "logprobs": None, "finish_reason": ending}
        ids = {"token_ids": tokens if self.ids else None}
        if not self.chat:
            ids["prompt_token_ids"] = self.prompt if self.ids and first else None
        if self.vllm:
            return choice | ids
        return choice | {key: x for key, x in ids.items() if x is not None and not self.chat}

    def _fingerprint(self):
        return {"system_fingerprint": "vllm-0.36.0-0123abcd"} if self.vllm else {}

    def _chat_prompt(self):
        if not (self.vllm and self.chat):
            return {}
        return {"prompt_token_ids": self.prompt if self.ids else None}

    def _usage(self):
        prompt, generated = len(self.prompt), len(self.answer.tokens) * len(self.choices)
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + generated,
            "completion_tokens": generated,
        }

    def _metrics(self):
        if not (chain := self.draft_tokens):
            return None
        accepted, steps = self.answer.accepted, len(self.answer.accepted)
        return {
            "speculative_decoding": {
                "mean_acceptance_length": 1 + sum(accepted) / max(1, steps),
                "draft_acceptance_rate": sum(accepted) / max(1, steps * chain),
                "acceptance_histogram": [accepted.count(n) for n in range(chain + 1)],
                "num_spec_steps": steps,
                "num_accepted_draft_tokens": sum(accepted),
                "num_draft_tokens": steps * chain,
                "num_spec_tokens": chain,
                "num_verified_draft_tokens": steps * chain,
                "per_step_accepted": accepted,
                "per_step_drafted": [chain] * steps,
                "per_step_verified": [chain] * steps,
            }
        }

    def _sglext(self):
        extension, accepted = {}, self.answer.accepted
        if self.body.get("return_spec_tokens_details") and self.draft_tokens:
            extension["spec_tokens_details"] = {
                "spec_accept_length": len(self.answer.tokens) / max(1, len(accepted)),
                "spec_num_correct_drafts": sum(accepted),
                "spec_num_proposed_drafts": len(accepted) * self.draft_tokens,
                "spec_verify_ct": len(accepted),
            }
        if self.chat and self.body.get("return_input_ids_in_sglext"):
            extension["input_ids"] = self.prompt
        if self.chat and self.body.get("return_output_ids_in_sglext"):
            extension["output_ids"] = [self.answer.tokens for _ in self.choices]
        return {"sglext": extension} if extension else {}
