"""Stands in for the package `flash_attn`, so that Transformers' flash function calls code that is no library's."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
from transformers import modeling_flash_attention_utils as utils

flash_attn_with_kvcache = None


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """All are `[batch, tokens, heads, dim]`."""
    k, v = (x.float().repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    places = torch.arange(k.shape[1], device=q.device)
    distances = places[-q.shape[1] :, None] - places
    hidden = (distances < 0) & causal | (distances > window_size[0]) & (window_size[0] >= 0)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v).to(q.dtype)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    options = dropout_p, softmax_scale, causal, window_size, softcap
    parts = [flash_attn_func(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans]
    return torch.cat(parts)


def use_flash_attention(model, monkeypatch):
    padding = SimpleNamespace(pad_input=utils._pad_input, unpad_input=utils._unpad_input)
    monkeypatch.setitem(sys.modules, "flash_attn", sys.modules[__name__])
    monkeypatch.setitem(sys.modules, "flash_attn.bert_padding", padding)
    monkeypatch.setattr(utils, "is_flash_attn_2_available", lambda *_, **__: True)
    model.config._attn_implementation_internal = "flash_attention_2"
    return model
