"""Tiny random transformers models, with the tiny tokenizer's 300 tokens."""

import copy

import torch
import transformers

from tests.support.tiny_tokenizer import write_tokenizer

DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
GROUPED = DECODER | {"num_key_value_heads": 2}
CONFIGS = {
    "gpt_neox": DECODER,
    "opt": DECODER | {"ffn_dim": 64, "word_embed_proj_dim": 32, "tie_word_embeddings": False},
    "starcoder2": GROUPED | {"sliding_window": 5, "tie_word_embeddings": False},
    # Its layers take turns at a sliding window.
    "gemma2": GROUPED | {"head_dim": 8, "sliding_window": 5, "tie_word_embeddings": False},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "tie_word_embeddings": False},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "tie_word_embeddings": False},
    "bart": {"d_model": 32, "max_position_embeddings": 512, "tie_word_embeddings": False}
    | {
        f"{stack}_{key}": value
        for stack in ("encoder", "decoder")
        for key, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
    },
}
TOKENS = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def build(kind, **values):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | TOKENS | values)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_config(config).eval()
        # The usual weights are so small that context hardly counts. But BART's attention, which
        # comes before its norm, would drown the token.
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                gain = 0.3 if kind == "bart" and "out_proj" in name else 1.5
                weight.normal_(std=gain / weight.shape[1] ** 0.5)
        model.get_output_embeddings().weight[:3] *= 0.1  # so that the text rarely ends
    return model


@torch.no_grad()
def disturbed(model):
    """A draft that is often right, and often wrong."""
    draft = copy.deepcopy(model)
    head = draft.get_output_embeddings().weight
    head += 0.3 * head.std() * torch.randn(head.shape, generator=torch.Generator().manual_seed(1))
    return draft


def save(model, folder):
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def greedy(model, prompt, max_tokens):
    """transformers' own new tokens."""
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens)
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
