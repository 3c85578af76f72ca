"""The requests that are in an engine, and how their decoders' updates reach the scheduler."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

from torch import Tensor

from hf_paged.core.scheduler import Scheduler
from hf_paged.core.types import Chunk, Sequence, SequenceGroup
from hf_paged.engine.cuda.transfer import Download
from hf_paged.engine.decoding.updates import Accept, Append, Branch, Decision, Fail, Finish, Fork, Park, Reorder, Update
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.ranks import World
from hf_paged.engine.request import Decoder, LogitsSlice, Request
from hf_paged.errors import BadRowError


class PendingTokens:
    """The tokens of a decision that runs ahead. Until they reach the host, their sequences end in a placeholder.

    The next step's input is filled in on the device. So a row that ends at EOS runs one step too many.
    """

    def __init__(self, decision: Decision, sequences: list[Sequence | None]) -> None:
        self.tokens = decision.tensors[0]
        self._finish = decision.finish
        self.download = Download(*decision.tensors)
        self._sequences = [sequence for sequence in sequences if sequence is not None]
        for index, sequence in enumerate(sequences):
            if sequence is not None:
                sequence.tokens.append(-1 - index)

    def settle(self, tensors: list[Tensor]) -> list[Update]:
        """Take what the download has brought."""
        for sequence in self._sequences:
            sequence.tokens.pop()
        return self._finish(tensors)


class RequestTable:
    """The requests that are in an engine."""

    def __init__(self, scheduler: Scheduler, world: World) -> None:
        self.scheduler = scheduler
        self.world = world
        self.live: dict[Request, None] = {}  # in order of arrival
        self.request_of: dict[SequenceGroup, Request] = {}
        self.dropped: list[Iterable[SequenceGroup]] = []  # finalizers append to it, on any thread
        self.pending: PendingTokens | None = None

    def start(self, request: Request) -> None:
        self.live[request] = None
        groups = request.decoder.start(request, max(1, self.scheduler.max_running // 8))
        request.groups.clear()  # in place, as `dropped` may hold it
        self._adopt(request, groups)
        for group in groups:
            self.scheduler.add(group)
        self._retire_if_done(request)

    def restart(self) -> None:
        """Queue every request again, after the scheduler has lost its queues."""
        self.request_of, self.pending = {}, None
        for request in list(self.live):
            if request.error is None:
                self.start(request)
            else:
                request.groups.clear()
                self._retire_if_done(request)

    @property
    def pending_tokens(self) -> Tensor | None:
        return self.pending.tokens if self.pending else None

    def invalid_chunks(self, chunks: tuple[Chunk, ...]) -> list[Fail]:
        """Find the chunks that must not run."""
        limit = cast(BatchKey, chunks[0].group.batch_key).model.max_positions or sys.maxsize
        failures = []
        for chunk in chunks:
            decoder = self.request_of[chunk.group].decoder
            error = decoder.check_chunk(chunk)
            if chunk.end > limit:
                error = BadRowError(
                    chunk.group.rows[0] // decoder.repeats,
                    f"has grown past the {limit} positions that this model has learned: lower max_new_tokens, or "
                    "shorten the prompt",
                )
            if error is not None:
                failures.append(Fail(chunk.group, error))
        return failures

    def logits_by_decoder(self, chunks: tuple[Chunk, ...]) -> dict[type[Decoder], list[LogitsSlice]]:
        items, start = defaultdict(list), 0
        for chunk in chunks:
            request, end = self.request_of.get(chunk.group), start + chunk.num_logits
            if request is not None and chunk.num_logits:
                items[type(request.decoder)].append(LogitsSlice(request, chunk, range(start, end)))
            start = end
        return items

    def accept(self, decision: Decision, may_run_ahead: bool) -> None:
        """Apply a decision's updates, now or at the next `settle`."""
        if may_run_ahead and decision.ahead is not None and self.pending is None:
            self.pending = PendingTokens(decision, decision.ahead())
            return
        tensors = decision.tensors
        if not all(tensor.is_cpu for tensor in tensors):
            tensors = Download(*tensors).wait()  # the one host sync of a step
        self.apply(decision.finish(self.world.first_tensors(tensors)))

    def settle(self) -> bool:
        """Apply the decision that has run ahead, and say whether there was one."""
        if self.pending is None:
            return False
        self.apply(self.pending.settle(self.pending.download.wait()))
        self.pending = None
        return True

    def apply(self, updates: Iterable[Update]) -> None:
        for update in updates:
            group = update.group
            request = self.request_of.get(group)
            if request is None:  # it was aborted while its tokens were on their way
                continue
            match update:
                case Append(_, token):
                    group.sequences[0].tokens.append(token)
                    self._count(request, 1)
                case Accept(_, num_drafts):
                    self.scheduler.accept_drafts(group.sequences[0], num_drafts)
                    self._count(request, num_drafts)
                case Fork(_, tokens):
                    forks = self.scheduler.fork(group, list(tokens))
                    for fork, token in zip(forks, tokens.values(), strict=True):
                        fork.sequences[0].tokens.append(token)
                    self._adopt(request, forks)
                    self._count(request, len(group.rows))
                    self.remove(group)
                case Branch(_, branches):
                    forks = self.scheduler.fork(group, list(branches))
                    for fork, given in zip(forks, branches.values(), strict=True):
                        fork.sequences[0].tokens += given
                        fork.sequences[0].num_wanted = len(given)
                    self._adopt(request, forks)
                    self.remove(group)
                case Reorder(_, parents, tokens):
                    self.scheduler.reorder(group, parents)
                    for sequence, token in zip(group.sequences, tokens, strict=True):
                        sequence.tokens.append(token)
                    self._count(request, len(tokens))
                case Finish(_, num_generated):
                    self._count(request, num_generated)
                    self.remove(group)
                case Park():
                    self.scheduler.park(group)
                    self._disown(group)
                case Fail(_, error):
                    self.fail(request, error)

    def remove(self, group: SequenceGroup) -> None:
        """Free the blocks of a group, which may be parked and so belong to no request."""
        self.scheduler.remove(group)
        self._disown(group)

    def fail(self, request: Request, error: BaseException) -> None:
        request.error = request.error or error
        for group in list(request.groups):
            self.remove(group)

    def free_dropped(self) -> None:
        """Remove the groups that clients have dropped."""
        items = self.dropped[:]
        if items or self.world.size > 1:
            dropped = dict.fromkeys(group for groups in items for group in list(groups))
            for group in self.world.agree_on_drops(list(dropped), self.scheduler.groups):
                self.remove(group)
                del dropped[group]
            self.dropped[: len(items)] = [groups for groups in items if not dropped.keys().isdisjoint(groups)]

    def _adopt(self, request: Request, groups: list[SequenceGroup]) -> None:
        request.groups.update(dict.fromkeys(groups))
        self.request_of.update(dict.fromkeys(groups, request))

    def _disown(self, group: SequenceGroup) -> None:
        if (request := self.request_of.pop(group, None)) is not None:
            del request.groups[group]
            if group.rows[0] == 0 and request.prompts:
                request.num_cached = max(request.num_cached, min(group.num_cached, len(request.prompts[0])))
            self._retire_if_done(request)

    def _retire_if_done(self, request: Request) -> None:
        if not request.groups:
            request.is_done = True
            del self.live[request]

    def _count(self, request: Request, num_tokens: int) -> None:
        request.num_generated += num_tokens
        self.scheduler.counters.generated_tokens += num_tokens
