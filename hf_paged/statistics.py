"""What `hf_paged.stats` returns."""

from dataclasses import dataclass

from hf_paged.options import format_bytes


@dataclass(frozen=True, kw_only=True)
class Stats:
    # Of this thread's last call; None before its first. `reason` says why the route was not a faster one.
    route: str | None
    reason: str | None
    backend: str | None
    fused: float = 0.0  # the share of the weights that fused kernels read
    invariant: bool = False  # a row's logits have the same bits in any batch
    # Now
    blocks_in_use: int
    committed_bytes: int
    # Since the last `enable`
    peak_blocks: int
    peak_running: int
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    generated_tokens: int
    preemptions: int
    swapped_blocks: int
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    probes: int = 0

    def __repr__(self) -> str:
        return (
            f"Stats(route={self.route!r}, backend={self.backend!r}, fused={self.fused:.2f}, "
            f"invariant={self.invariant}, reason={self.reason!r},\n"
            f"      blocks_in_use={self.blocks_in_use}, committed_bytes={self.committed_bytes} "
            f"({format_bytes(self.committed_bytes)}), peak_blocks={self.peak_blocks}, "
            f"peak_running={self.peak_running},\n"
            f"      prompt_tokens={self.prompt_tokens}, cached_tokens={self.cached_tokens}, "
            f"computed_tokens={self.computed_tokens}, generated_tokens={self.generated_tokens},\n"
            f"      preemptions={self.preemptions}, swapped_blocks={self.swapped_blocks}, probes={self.probes},\n"
            f"      steps={self.steps}, drafted_tokens={self.drafted_tokens}, accepted_tokens={self.accepted_tokens})"
        )
