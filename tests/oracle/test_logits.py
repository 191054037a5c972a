"""Logits agree with those of transformers, on trained weights and on every architecture."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

# Relative RMS error of a token's logits, with f32 weights.
BOUNDS = {"reference": 1e-4, "cpu": 2e-3}
TOKENS = 150
SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
}


def rope(kind, theta=10000.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# name: (model type, what differs from its defaults)
MODELS = {
    "llama3": ("llama", rope("llama3", 500000.0, **LLAMA3) | {"tie_word_embeddings": True}),
    "llama_biases": (
        "llama",
        rope("linear", factor=2.0) | {"attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 24, "head_dim": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": (
        "qwen2",
        rope("yarn", **YARN)
        | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", rope("yarn", **YARN, truncate=False) | {"head_dim": 32}),
    "qwen3_yarn_settings": (
        "qwen3",
        rope("yarn", **YARN, beta_fast=4.0, beta_slow=0.5, attention_factor=0.9) | {"head_dim": 32},
    ),
    "qwen3moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "head_dim": 32}),
    "qwen3moe_fused": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": False}),
    "granitemoe": (
        "granitemoe",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "embedding_multiplier": 1.5,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 6.0,
        },
    ),
}


def random_model(name):
    """The usual initialization is so small that attention is uniform and routing moot."""
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(1)
    for key, weights in model.named_parameters():
        noise = torch.randn(weights.shape, generator=generator)
        if weights.ndim == 1:
            weights.data = 0.3 * noise + key.endswith("weight")
        else:
            weights.data = noise if "embed" in key else noise / weights.shape[-1] ** 0.5
    return model.eval()


def save(model, folder, fused):
    """transformers saves one tensor for each expert, and holds them fused in memory."""
    model.save_pretrained(folder)
    if fused:
        save_file(model.state_dict(), folder / "model.safetensors")
    if model.config.model_type == "qwen3_moe":
        assert (
            any("gate_up_proj" in key for key in load_file(folder / "model.safetensors")) == fused
        )


def check_logits(quern, model, folder, tokens, scratch):
    with torch.no_grad():
        truth = model(torch.tensor([tokens])).logits[0].numpy()
    quern("convert", folder, scratch / "model.gguf", "--type", "f32")
    routed = "num_experts_per_tok" in json.loads((folder / "config.json").read_text())
    for device, bound in BOUNDS.items():
        options = ["--tokens", ",".join(map(str, tokens)), "--device", device]
        quern("logits", scratch / "model.gguf", *options, "-o", scratch / "logits.npy")
        ours = np.load(scratch / "logits.npy")
        assert ours.shape == truth.shape
        errors = np.linalg.norm(ours - truth, axis=1) / np.linalg.norm(truth, axis=1)
        print(f"{device}: median {np.median(errors):.1e}, worst {errors.max():.1e}")
        # The cache's rounding can flip a close choice of expert.
        assert (np.median(errors) if routed and device == "cpu" else errors.max()) <= bound, device
    (scratch / "model.gguf").unlink()


@pytest.mark.parametrize("name", MODELS)
def test_tiny_random_checkpoint(quern, tmp_path, name):
    model = random_model(name)
    save(model, tmp_path / "checkpoint", fused=name.endswith("fused"))
    tokens = np.random.default_rng(1).integers(SIZES["vocab_size"], size=TOKENS).tolist()
    check_logits(quern, model, tmp_path / "checkpoint", tokens, tmp_path)


def test_trained_checkpoint(quern, smollm, tmp_path):
    question = "A quern is a pair of stones for grinding grain by hand. Who used one, and when?"
    tokens = transformers.AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    check_logits(quern, model, smollm, tokens, tmp_path)
