"""Tiny Hugging Face models with random weights, and padded batches for them."""

import torch

from utilities.seeding import generator_for, seeded

N_WORDS = 40
_SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_LLAMA = _SIZES | {"intermediate_size": 32, "num_key_value_heads": 2}
_BART = {"d_model": 16, "dropout": 0.0, "init_std": 0.3, "decoder_start_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
SETTINGS = {
    "LlamaForCausalLM": _LLAMA,
    "MixtralForCausalLM": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "GptOssForCausalLM": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "OPTForCausalLM": _SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "BertForQuestionAnswering": _SIZES | {"intermediate_size": 32},
    "BertForTokenClassification": _SIZES | {"intermediate_size": 32, "num_labels": N_WORDS},
    "BartForConditionalGeneration": _BART,
    "M2M100ForConditionalGeneration": _BART
    | dict.fromkeys(("encoder_layerdrop", "decoder_layerdrop", "attention_dropout"), 0.0),
    "T5ForConditionalGeneration": _T5 | {"decoder_start_token_id": 0, "dropout_rate": 0.0},
}


def tiny(name, **changes):
    import transformers

    kind = getattr(transformers, name)
    with seeded(0):
        return kind(kind.config_class(vocab_size=N_WORDS, **SETTINGS[name] | changes)).eval()


def padded_text(seed, filler, length=10, n_texts=16, left=False):
    """Return tokens with `filler` as their padding, their mask, and labels that ignore it."""
    generator = generator_for(seed)
    tokens = torch.randint(3, N_WORDS, (n_texts, length), generator=generator)
    mask = torch.arange(length) < torch.randint(3, length + 1, (n_texts, 1), generator=generator)
    mask = mask.flip(1) if left else mask
    return {
        "input_ids": tokens.masked_fill(~mask, filler),
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }
