"""Each kind of head from transformers' blocks, with everything computed again for each draft."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.support.tiny_heads import BLOCK, BLOCK_LAYERS, BLOCK_READS, DFLASH2, MASK, VOCABULARY

_MTP_NAMES = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "post_norm",
    "mtp.layers.0": "mtp_block",
}


def _target(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def _causal(count, window=0):
    distance = torch.arange(count)[:, None] - torch.arange(count)
    sees = (distance >= 0) & (distance < (window or count))
    return torch.where(sees, 0, -torch.inf)[None, None]


def _spread(logits, tensors):
    if "d2t" not in tensors:
        return logits.numpy()
    row = np.full(VOCABULARY, -np.inf, np.float32)
    row[tensors["d2t"] + np.arange(len(logits))] = logits
    return row


def mtp_layer(target):
    model = target.model
    full = target.config.layer_types.index("full_attention")
    return MtpLayer(target.config, type(model.layers[0]), type(model.norm), full)


def mtp_outputs(target, layer, tokens, hidden):
    embedded, count = target.model.embed_tokens(tokens), tokens.shape[1]
    positions = torch.arange(count).expand(3, len(tokens), -1)
    turns = target.model.rotary_emb(embedded, positions)
    return layer(embedded, hidden, turns, _causal(count), positions[0], None)


def mtp_tensors(layer):
    """Under the names of a checkpoint."""
    return {
        name.replace(ours, stored, 1): value.detach()
        for name, value in layer.state_dict().items()
        for stored, ours in _MTP_NAMES.items()
        if name.startswith(ours)
    }


def mtp(folder):
    target, stored = _target(folder), load_file(folder / "model.safetensors")
    layer = mtp_layer(target)
    for name, weight in mtp_tensors(layer).items():
        weight.copy_(stored[name])

    @torch.no_grad()
    def logits(text, path):
        hidden = target.model(torch.tensor([text[:-1]])).last_hidden_state
        for depth in range(len(path) + 1):
            tokens = torch.tensor([[*text[1:], *path[:depth]]])
            hidden = torch.cat([hidden, mtp_outputs(target, layer, tokens, hidden)[:, -1:]], 1)
        return target.lm_head(hidden[0, -1]).numpy()

    return logits


def assistant(folder, head_folder):
    target, head = _target(folder), _target(head_folder)

    @torch.no_grad()
    def logits(text, path):
        out = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        shared, hidden = dict(out.shared_kv_states), out.last_hidden_state[:, -1:]
        # What the target's own sliding layer would see at the draft's position, less that itself.
        seen = target.config.sliding_window - 1
        shared["sliding_attention"] = [part[:, :, -seen:] for part in shared["sliding_attention"]]
        for token in text[-1], *path:
            embedded = target.model.embed_tokens(torch.tensor([[token]]))
            drafted = head(
                inputs_embeds=torch.cat([embedded, hidden], -1),
                position_ids=torch.tensor([[len(text) - 1]]),
                shared_kv_states=shared,
            )
            hidden, row = drafted.last_hidden_state, drafted.logits[0, 0].numpy()
        # transformers gives the tokens of the other clusters one low logit.
        return np.where(row == row.min(), -np.inf, row) if head.masked_embedding else row

    return logits


def eagle3(folder, tensors, layer, reads, options):
    target, weights = _target(folder), {k: torch.from_numpy(v) for k, v in tensors.items()}
    is_qwen = layer["model_type"] == "qwen3"
    config = transformers.AutoConfig.for_model(**layer, attn_implementation="eager")
    attention = (qwen3.Qwen3Attention if is_qwen else llama.LlamaAttention)(config, 0)
    mlp, rotary = qwen3.Qwen3MLP(config), llama.LlamaRotaryEmbedding(config)
    for prefix, block in ("self_attn", attention), ("mlp", mlp):
        for name, weight in block.named_parameters():
            weight.data = weights[f"midlayer.{prefix}.{name}"]

    def normed(name, x, applies=True):
        if not applies:
            return x
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    @torch.no_grad()
    def logits(text, path):
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        parts = [
            normed(f"fc_norm.{n}", states[at], "each" in options) for n, at in enumerate(reads)
        ]
        hidden = normed("input_norm", torch.cat(parts, -1), "all" in options)
        hidden = hidden @ weights["fc.weight"].T
        table = weights.get("embed_tokens.weight", target.get_input_embeddings().weight)
        for depth in range(len(path) + 1):
            embedded, count = table[[*text[1:], *path[:depth]]][None], hidden.shape[1]
            own = normed("midlayer.hidden_norm", hidden)
            both = torch.cat([normed("midlayer.input_layernorm", embedded), own], -1)
            mask = _causal(count, layer["sliding_window"] if "slides" in options else 0)
            x = attention(both, rotary(both, torch.arange(count)[None]), mask)[0]
            x = x + (own if "residual" in options else hidden)
            x = x + mlp(normed("midlayer.post_attention_layernorm", x))
            hidden = torch.cat([hidden, normed("norm", x[:, -1:], "feedback" in options)], 1)
        final = normed("norm", x[0, -1], "bare" not in options)
        return _spread(final @ weights["lm_head.weight"].T, tensors)

    return logits


def block(folder, tensors, first_row, window=0, window_is_causal=True):
    """`first_row` of the block gives the first draft. `window` is the first layer's."""
    target, weights = _target(folder), {k: torch.from_numpy(v) for k, v in tensors.items()}
    config = transformers.AutoConfig.for_model(**BLOCK_LAYERS, attn_implementation="eager")
    layers = torch.nn.ModuleList(qwen3.Qwen3DecoderLayer(config, n) for n in range(2))
    for name, weight in layers.named_parameters():
        weight.data = weights[f"layers.{name}"]

    def normed(name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    def convolved(name, side, x, source):
        """DFlash2's two taps. `source` is the normed input of attention or the MLP."""
        if f"{name}.base_kernel" not in weights:
            return x
        by_group = (source @ weights[f"{name}.kernel_projection.weight"].T).unflatten(
            -1, (2, 2, -1)
        )
        taps = weights[f"{name}.base_kernel"][side] + by_group[:, :, side].repeat_interleave(8, -1)
        return taps[:, :, 0] * x + taps[:, :, 1] * torch.nn.functional.pad(x, (0, 0, 1, -1))

    @torch.no_grad()
    def logits(text, path):
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        joined = torch.cat([states[layer + 1] for layer in BLOCK_READS], -1)
        context = normed("hidden_norm", joined @ weights["fc.weight"].T)
        table = weights.get("embed_tokens.weight", target.get_input_embeddings().weight)
        x, count = table[[text[-1], *[MASK] * (BLOCK - 1)]][None], len(text) - 1 + BLOCK
        turns = qwen3.Qwen3RotaryEmbedding(config)(x, torch.arange(count)[None])
        for number, layer in enumerate(layers):
            mask = _causal(count, window) if window and not number else torch.zeros(count, count)
            mask = mask if window_is_causal else mask.tril()
            name, given = f"layers.{number}.attention_conv", layer.input_layernorm(x)
            rows = torch.cat([context, convolved(name, 0, given, given)], 1)
            out = layer.self_attn(rows, turns, mask.reshape(1, 1, count, count))[0][:, -BLOCK:]
            x = x + convolved(name, 1, out, given)
            name, given = f"layers.{number}.mlp_conv", layer.post_attention_layernorm(x)
            x = x + convolved(name, 1, layer.mlp(convolved(name, 0, given, given)), given)
        final = normed("norm", x)[0, first_row + len(path)]
        row = final @ weights.get("lm_head.weight", target.lm_head.weight).T
        if "markov_head.markov_w1.weight" in weights:
            previous = weights["markov_head.markov_w1.weight"][[*text, *path][-1]]
            row = row + previous @ weights["markov_head.markov_w2.weight"].T
        if (selector := "candidate_selector") + ".successor_codebook" in weights:
            previous = weights[f"{selector}.predecessor_codebook"][[*text, *path][-1]]
            gate = previous * (weights[f"{selector}.hidden_projection.weight"] @ final)
            is_candidate = row >= row.topk(DFLASH2["selector_top_k"]).values[-1]
            row = (row + weights[f"{selector}.successor_codebook"] @ gate).where(
                is_candidate, -np.inf
            )
        return _spread(row, tensors)

    return logits
