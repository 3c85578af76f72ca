"""Submits many separate `generate` calls to the engine as one continuous batch, with no padding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_paged.engine.decoding.sample import SamplingParams
from hf_paged.engine.request import Request
from hf_paged.errors import Refusal
from hf_paged.patches.generate.call import GenerateCall
from hf_paged.patches.generate.continuous import ContinuousCall, submit_call
from hf_paged.patches.generate.entry import prepare_call
from hf_paged.patches.generate.media import Embedder, Prompts
from hf_paged.patches.generate.processors import sampling_params, serves_any_prompt
from hf_paged.patches.generate.progress import Progress, observed
from hf_paged.patches.generate.row_options import RowOptions, seeded
from hf_paged.patches.generate.submission import Owner, Submission
from hf_paged.patches.model.foreign import is_foreign
from hf_paged.patches.route import Route, announce, choose_route, prepare_model, refuse_early
from hf_paged.patches.runtime import PreparedModel, installed, require_runtime
from hf_paged.patches.sharding import agree_on_call

T = TypeVar("T")

WITH_IMAGES = "a row has both an adapter of its own and images. Make that adapter the active one"


@dataclass(frozen=True, eq=False)
class Template:
    """Some settings as Transformers has prepared them, on a prompt of one token."""

    arguments: dict[str, Any]
    call: GenerateCall
    max_new_tokens: int  # that it was prepared with


def one_row(prompt: list[int], device: torch.device | str = "cpu") -> dict[str, Any]:
    input_ids = torch.tensor([prompt], device=device)
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


class Submitter:
    """Submits calls without waiting for them. They have one owner, so together they get one share of the batch."""

    def __init__(
        self, model: PreTrainedModel, prepared: PreparedModel | Refusal | None = None, owner: Owner | None = None
    ) -> None:
        """`model` is the one whose `generate` the user would call. Give `prepared` if it has just been checked."""
        self.model = model
        self.runtime = require_runtime(model)
        self._prepared, self._prepared_at = prepared, -1
        self.mixes_adapters = False  # so that calls with no adapter of their own share a step with those that have
        self.cache_salt = b""  # its calls share prefixes only with those that have the same
        self._owner, self._embedder = owner or Owner(), Embedder()
        self._running: list[Request] = []
        self._num_finished = self._finished_tokens = 0
        self._plans: dict[tuple[Template, bool, str | None], tuple[Route, SamplingParams] | None] = {}

    def prepared(self, adapter: str | None = None, may_mix: bool = True) -> PreparedModel | Refusal:
        """Return the model for a call with this adapter. Calls share a check, until a reader may have had a result."""
        if self._owner.is_read_ahead and self._prepared_at != (now := self.runtime.counters.steps + self._num_finished):
            self._prepared, self._prepared_at = None, now
        self._prepared = plain = self._prepared or prepare_model(self.runtime)
        if self.cache_salt and isinstance(plain, PreparedModel) and plain.salt is not None:
            plain = replace(plain, salt=plain.salt + self.cache_salt)
        self.mixes_adapters |= adapter is not None
        if not may_mix or not self.mixes_adapters:
            return plain if adapter is None else Refusal(WITH_IMAGES)
        mixing = self.runtime.mixing_adapters(plain)
        return plain if adapter is None and isinstance(mixing, Refusal) else mixing

    @torch.no_grad()
    def submit(self, arguments: dict[str, Any], options: RowOptions | None = None) -> ContinuousCall | None:
        """Submit a call with its inputs on the host, or return None if it must go through `model.generate`."""
        runtime = self.runtime
        agree_on_call(runtime.world, runtime.model, arguments)
        has_streamer = runtime.world.any(arguments.get("streamer") is not None)  # to prepare a call would feed it
        if has_streamer or not self.reaches_our_generate(arguments) or refuse_early(runtime, arguments, False):
            return None
        call = prepare_call(runtime, (), arguments, on_host=True)
        adapter = options.adapter if options else None
        route = choose_route(runtime, call, self.prepared(adapter, may_mix=not call.images), self._embedder)
        if route.name != "continuous" or (options and options.logprobs is not None and call.config.num_beams > 1):
            return None
        announce(runtime, route)
        submitted = submit_call(runtime, route, call, self._owner, options, [adapter] if adapter else ())
        self._running.append(submitted.handle.request)
        return submitted

    def template(self, arguments: dict[str, Any]) -> Template | None:
        """Have Transformers check and prepare some settings. Return the result if it will serve any prompt.

        A call that only stock can prepare is checked when it runs.
        """
        runtime, given = self.runtime, one_row([0]) | arguments
        if "streamer" in given or not self.reaches_our_generate(given) or refuse_early(runtime, given, False):
            return None
        call = prepare_call(runtime, (), given, on_host=True)
        has_objects = any(given.get(name) is not None for name in ("logits_processor", "stopping_criteria"))
        if has_objects or runtime.world.size > 1 or not serves_any_prompt(call.processors, call.config):
            return None
        # Each row has its own length, which `submit_tokens` checks. So the shortest stands for all.
        call.config.max_length, call.config.max_new_tokens, limit = 2, 1, call.config.max_new_tokens
        return Template(given, call, limit)

    def plan(self, template: Template, options: RowOptions | None) -> tuple[Route, SamplingParams] | None:
        """The route and the parameters of a template's rows, worked out once. None off the engine."""
        runtime, call, adapter = self.runtime, template.call, options.adapter if options else None
        if options and options.logprobs is not None and call.config.num_beams > 1:
            return None
        if (key := (template, self.mixes_adapters, adapter)) not in self._plans:
            plan = None
            if self.reaches_our_generate(template.arguments) and not refuse_early(runtime, template.arguments, False):
                route = choose_route(runtime, call, self.prepared(adapter))
                if route.name == "continuous" and route.prepared:
                    parts = call.host_ids, call.processors, call.criteria, call.config
                    plan = route, sampling_params(*parts, route.prepared.packed.sampling_kernel)
            self._plans[key] = plan
        return self._plans[key]

    def submit_tokens(
        self, prompt: list[int], template: Template, max_new_tokens: int, options: RowOptions | None
    ) -> Submission | None:
        """As `submit`, at a small part of its cost."""
        if (plan := self.plan(template, options)) is None:
            return None
        (route, params), runtime = plan, self.runtime
        assert route.prepared is not None
        if any(len(prompt) + max_new_tokens > limit for limit in route.prepared.packed.limits):
            return None
        announce(runtime, route)
        prompts = np.broadcast_to(np.array(prompt, np.int32), (template.call.repeats, len(prompt)))
        params = seeded(params, options, runtime.world, prompts=prompts, max_new_tokens=max_new_tokens)
        submitted = Submission(runtime, route.prepared, template.call, params)
        submitted.submit(Prompts([prompt], {}), self._owner, [options.adapter] if options and options.adapter else ())
        self._running.append(submitted.handle.request)
        return submitted

    def run_unbatched(self, work: Callable[[], T], num_calls: int, progress: Progress) -> T:
        """Run work that goes through `model.generate` and stands for `num_calls`, under its progress bar."""
        counters: list[Callable[[], int]] = [lambda: 0]

        def on_step(count: Callable[[], int]) -> None:
            counters[0] = count
            self.show(progress, count)

        result = observed(work, on_step)
        self.count_finished(num_calls)
        self._finished_tokens += counters[0]()
        self.show(progress)
        return result

    def count_finished(self, num_calls: int) -> None:
        """For the progress bar: these have ended without being submitted."""
        self._num_finished += num_calls

    def show(self, progress: Progress, other_tokens: Callable[[], int] = lambda: 0) -> None:
        """Update a bar with the calls that have finished, and the tokens of all."""
        running = []
        for request in self._running:
            if request.is_done:
                self._num_finished += 1
                self._finished_tokens += request.num_generated
            else:
                running.append(request)
        self._running = running
        progress.update(
            self._num_finished,
            lambda: self._finished_tokens + sum(request.num_generated for request in running) + other_tokens(),
        )

    def reaches_our_generate(self, arguments: dict[str, Any]) -> bool:
        """Say whether `model.generate` would pass the call on to ours unchanged. A user's wrapper must see it."""
        model, base = self.model, self.runtime.model
        patch = installed(base)
        if patch is None or patch.previous is not None or base.generate is not patch:
            return False
        if model.generate is patch:
            return True
        adapter = getattr(model, "active_peft_config", None)
        is_plain_peft = (
            adapter is not None
            and not is_foreign(model.generate)
            and not adapter.is_prompt_learning
            and not hasattr(type(model.base_model), "generate")  # as the tuners of X-LoRA and Poly have
            and not getattr(adapter, "alora_invocation_tokens", None)
            and "adapter_names" not in arguments
        )
        if is_plain_peft:
            base.generation_config = model.generation_config  # which is all that PEFT's `generate` then does
        return is_plain_peft
