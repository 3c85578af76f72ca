"""Decides whose fault a failed step was, so that only that request fails.

A failed forward or decision is withdrawn, and costs the others nothing but their recurrent states. After any other
failure the tables may be half edited, so all KV is thrown away. Requests recompute what they lose, and get the same
tokens.
"""

from collections import defaultdict

from torch import Tensor

from hf_paged.core.types import Chunk, StepPlan
from hf_paged.engine.decoding.updates import Decision, Fail
from hf_paged.engine.model_runner import ModelRunner, halves
from hf_paged.engine.request import Decoder, LogitsSlice, Request
from hf_paged.engine.request_table import RequestTable
from hf_paged.errors import CapacityError, StateLostError, is_out_of_memory


class Recovery:
    def __init__(self, runner: ModelRunner, requests: RequestTable) -> None:
        self.runner, self.requests = runner, requests
        self.scheduler, self.world = requests.scheduler, runner.world

    def withdraw(self, plan: StepPlan, failures: list[Fail]) -> None:
        """Take back a plan that has not been computed, and fail these requests. The others are planned again."""
        self.scheduler.tables.roll_back(plan.chunks)
        self.requests.settle()
        self.requests.apply(failures)

    def isolate_forward(self, error: Exception, plan: StepPlan) -> None:
        """Find the requests on which the forward fails, by running halves of the step."""
        if is_out_of_memory(error):
            raise error
        if isinstance(error, StateLostError):
            return self.withdraw(plan, [])
        self.world.report(error)
        failures = self._bisect(error, plan.chunks)
        if not failures and not self.runner.pressure.may_restart():  # it keeps failing, but only as a whole
            failures = [Fail(chunk.group, error) for chunk in plan.chunks]
        self.withdraw(plan, failures)

    def isolate_decision(
        self, error: Exception, decoder_type: type[Decoder], items: list[LogitsSlice], logits: Tensor
    ) -> list[Decision]:
        """Decide for each request by itself, and fail those for which that raises."""
        if is_out_of_memory(error):
            raise error
        self.world.report(error)
        by_request = defaultdict(list)
        for item in items:
            by_request[item.request].append(item)
        if len(by_request) == 1:
            self.requests.fail(items[0].request, error)
            return []
        decisions = []
        for own in by_request.values():
            try:
                decisions.append(decoder_type.decide(own, logits, self.runner.in_parts))
            except Exception as own_error:
                self.isolate_decision(own_error, decoder_type, own, logits)
        return decisions

    def recover_from(self, error: BaseException, plan: StepPlan | None) -> None:
        """Restart after a failure that could not be withdrawn. If it keeps coming, the step's requests fail."""
        self.world.report(error)
        if not isinstance(error, Exception):
            raise error
        suspects = self._requests_of(plan.chunks if plan else ()) or list(self.requests.live)[:1]
        deserves_retry = len(suspects) > 1
        if is_out_of_memory(error):
            self.runner.pressure.cap_pool(0.5)
            cause, error = error, CapacityError("out of memory: free some, or lower max_running or max_kv_memory")
            error.__cause__, deserves_retry = cause, True
        self.restart()
        if not (deserves_retry and self.runner.pressure.may_restart()):
            for request in suspects:
                if not request.is_done:
                    self.requests.fail(request, error)

    def restart(self) -> None:
        self.runner.restart()
        self.scheduler.restart(self.runner.kv_cache.tables)
        self.requests.restart()

    def _bisect(self, error: Exception, chunks: tuple[Chunk, ...]) -> list[Fail]:
        """`chunks` have raised `error`. What the trials write goes to blocks that are rolled back afterwards."""
        suspects = self._requests_of(chunks)
        if len(suspects) == 1:
            return [Fail(chunks[0].group, error)]
        failures = []
        for half in map(set, halves(suspects)):
            own = tuple(chunk for chunk in chunks if self.requests.request_of[chunk.group] in half)
            try:
                self.runner.run(own, self.requests.pending_tokens)
            except StateLostError:
                continue
            except Exception as own_error:
                if is_out_of_memory(own_error):
                    raise
                self.world.report(own_error)
                failures += self._bisect(own_error, own)
        return failures

    def _requests_of(self, chunks: tuple[Chunk, ...]) -> list[Request]:
        requests = (self.requests.request_of.get(chunk.group) for chunk in chunks)
        return list(dict.fromkeys(request for request in requests if request is not None))
