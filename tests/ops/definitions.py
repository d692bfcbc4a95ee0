"""Each operator in float64 NumPy, written from its definition. No code here is shared with `npu_tts.ops`."""

from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def by_definition(operator):
    """The operator, with the function of this file that has its name in place of its reference."""

    def reference(*args):
        arrays = tree_map_only(torch.Tensor, lambda t: np.array(t.double() if t.is_floating_point() else t), args)
        result = globals()[operator.name](*arrays)
        for tensor, array in zip(tree_leaves(args), tree_leaves(arrays), strict=True):
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(torch.from_numpy(array))
        return tree_map_only(np.ndarray, torch.tensor, result)

    return replace(operator, reference=reference)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, gain, eps):
    return gain * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps)


def add_rms_norm(x, residual, gain, eps):
    return rms_norm(x + residual, gain, eps), x + residual


def add_layer_norm(x, residual, gain, bias, eps):
    total = x + residual
    return gain * (total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + eps) + bias


def pre_layer_norm(x, residual, gain, bias, eps):
    return add_layer_norm(x, residual, gain, bias, eps), x + residual


def stft(wave, basis, hop):
    starts = range(0, wave.shape[1] - basis.shape[1] + 1, hop)
    return np.stack([wave[:, start : start + basis.shape[1]] @ basis.T for start in starts], 1)


def istft(spectrum, basis, hop):
    wave = np.zeros((len(spectrum), (spectrum.shape[1] - 1) * hop + len(basis)))
    for frame in range(spectrum.shape[1]):
        wave[:, frame * hop : frame * hop + len(basis)] += spectrum[:, frame] @ basis.T
    return wave


def swiglu(gate_up):
    gate, up = np.split(gate_up, 2, -1)
    return gate * sigmoid(gate) * up


def norm_swiglu(x, residual, weight, eps):
    return swiglu(rms_norm(x + residual, 1, eps) @ weight.T), x + residual


def gated_tanh(x, bias):
    signal, gate = np.split(x + bias[:, None], 2, -1)
    return np.tanh(signal) * sigmoid(gate)


def snake(x, frequency, gain):
    return x + gain * (1 - np.cos(2 * frequency * x)) / 2


def int8_linear(x, weight, scale):
    return np.einsum("...i,oi,o->...o", x, weight, scale)


def embedding_sum(ids, table, offsets, addend):
    starts = [0] * ids.shape[-1] if offsets is None else offsets
    rows = [table[ids[..., group] + start] for group, start in enumerate(starts)]
    return sum(rows, 0 if addend is None else addend)


def rope(q, k, cos, sin):
    """Dimensions i and i + dim / 2 are one complex number, which is multiplied by e^(i angle)."""
    half = q.shape[-1] // 2
    turned = [(x[..., :half] + 1j * x[..., half:]) * (cos + 1j * sin)[..., :half] for x in (q, k)]
    return tuple(np.concatenate([z.real, z.imag], -1) for z in turned)


def kv_write(k, v, keys, values, cells):
    for token, cell in enumerate(cells):
        page, place = divmod(cell, keys.shape[1])
        keys[page, place], values[page, place] = k[token], v[token]


def attention(q, keys, values, view):
    interleaved, groups = q.ndim == 5, keys.shape[2]
    batch, tokens, heads, dim = (q := q.reshape(*q.shape[:2], -1, q.shape[-1])).shape
    result = np.zeros_like(q)
    for row, token, head in np.ndindex(batch, tokens, heads):
        pages = [row] if view.pages is None else view.pages[row]
        group = head % groups if interleaved else head * groups // heads
        k, v = (np.concatenate(cache[pages, :, group]) for cache in (keys, values))
        seen = np.arange(view.length)
        if view.hidden is not None:
            seen = seen[~view.hidden[row, 0, token, : view.length]]
        result[row, token, head] = softmax(k[seen] @ q[row, token, head] / np.sqrt(dim)) @ v[seen]
    return result.reshape(batch, tokens, -1)


def split_qkv(qkv, heads, rotation, cache, cells):
    q, k, v = np.split(qkv.reshape(*qkv.shape[:2], -1, heads.dim), [heads.q, heads.q + heads.kv], 2)
    if heads.gains is not None:
        q, k = rms_norm(q, heads.gains[: heads.q], heads.eps), rms_norm(k, heads.gains[heads.q :], heads.eps)
    if rotation:
        q, k = rope(q, k, *rotation)
    if cache is None:
        return q, k, v
    kv_write(np.concatenate(k), np.concatenate(v), *cache, cells)
    return q, *cache


def short_attention(qkv, heads, rotation, cache, view):
    return attention(*split_qkv(qkv, heads, rotation, cache, view.cells), view)


def store_rows(values, state, rows):
    for row, value in zip(rows, values, strict=True):
        state[row] = value


def sampling(logits, top_k, top_p, noise):
    ids = []
    for row, scores in enumerate(logits):
        best_first = np.argsort(-scores)
        if top_k is not None and top_k[row] > 0:
            best_first = best_first[scores[best_first] >= scores[best_first[top_k[row] - 1]]]
        if top_p[row] < 1:
            last = best_first[np.searchsorted(np.cumsum(softmax(scores[best_first])), top_p[row])]
            best_first = best_first[scores[best_first] >= scores[last]]
        kept = np.sort(best_first)
        ids.append(kept[np.searchsorted(np.cumsum(softmax(scores[kept])), noise[row])])
    return np.array(ids)


def next_token(logits, settings, noise, guards):
    if guards is not None:
        logits = logits * guards.factors ** -np.sign(logits) + guards.bans
    return sampling(logits * settings.inverse_temperature[:, None], settings.top_k, settings.top_p, noise)


def repetition_aware(scores, top_k, top_p, noise, recent, repeats):
    ids = []
    for row, chances in enumerate(softmax(scores)):
        best_first = np.argsort(-chances)
        count = min(top_k[row], np.searchsorted(np.cumsum(chances[best_first]), top_p[row]) + 1)
        kept = np.flatnonzero(chances >= chances[best_first[count - 1]])
        drawn = kept[np.searchsorted(np.cumsum(chances[kept]), noise[0, row] * chances[kept].sum())]
        if (recent[row] == drawn).sum() >= repeats:
            chances[drawn] = 0
            redrawn = np.searchsorted(np.cumsum(chances), noise[1, row] * chances.sum())
            drawn = chances.argmax() if top_k[row] == 1 else redrawn
        ids.append(drawn)
    return np.array(ids)


def flow_step(velocity, x, guidance, step):
    moved = x.copy()
    for row, (steered, free) in enumerate(zip(*np.split(velocity, 2), strict=True)):
        projection = free * (steered @ free) / (free @ free)
        moved[row] -= step * (projection + guidance[row] * (steered - projection))
    return moved, moved


def conv_input(x, skip, each, past, kept):
    bias, scale, shift, frequency, gain = each.table
    total = x + bias + (0 if skip is None else skip)
    window = snake(total * scale + shift, frequency, gain)
    if past is None:
        return [window]
    window = np.concatenate([past, window], 1)
    kept[:] = window[:, -past.shape[1] :]
    return [window, total]


def conv(window, weight, dilation):
    taps = weight.shape[1]
    steps = window.shape[1] - (taps - 1) * dilation
    return sum(window[:, tap * dilation :][:, :steps] @ weight[:, tap].T for tap in range(taps))


def depthwise_conv(window, weight, dilation):
    return conv(window, np.eye(weight.shape[1])[:, None] * weight, dilation)


def unfold(x, mask, past, kept, taps):
    steps, span = x.shape[1], past.shape[1]
    window = np.concatenate([past, x * mask[..., None]], 1)
    kept[:] = window[:, -span:]
    read = np.stack([window[:, tap * taps.dilation :][:, :steps, : taps.width] for tap in range(taps.kernel)], 2)
    columns = np.where(read < 0, taps.slope * read, read)
    columns = columns if taps.snake is None else snake(columns, *taps.snake)
    return [columns] if taps.lag is None else [columns, window[:, span - taps.lag : span - taps.lag + steps]]
