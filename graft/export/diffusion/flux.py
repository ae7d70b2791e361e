"""FLUX.1: dev, schnell and their fine-tunes."""

from graft.export.diffusion.family import DiffusionFamily, within

_EMBEDDER = {"in_layer": "linear_1", "out_layer": "linear_2"}
_DOUBLE_BLOCK = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm.scale": "attn.norm_q.weight",
    "img_attn.norm.key_norm.scale": "attn.norm_k.weight",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm.scale": "attn.norm_added_q.weight",
    "txt_attn.norm.key_norm.scale": "attn.norm_added_k.weight",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE_BLOCK = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "norm.query_norm.scale": "attn.norm_q.weight",
    "norm.key_norm.scale": "attn.norm_k.weight",
    "linear2": "proj_out",
}

FLUX = DiffusionFamily(
    name="Flux",
    table={
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        **within("time_in.", "time_text_embed.timestep_embedder.", _EMBEDDER),
        **within("vector_in.", "time_text_embed.text_embedder.", _EMBEDDER),
        **within("guidance_in.", "time_text_embed.guidance_embedder.", _EMBEDDER),
        **within("double_blocks.N.", "transformer_blocks.N.", _DOUBLE_BLOCK),
        **within("single_blocks.N.", "single_transformer_blocks.N.", _SINGLE_BLOCK),
        "final_layer.adaLN_modulation.1": "norm_out.linear",
        "final_layer.linear": "proj_out",
    },
    diffusers_marks=(
        "x_embedder.weight",
        "time_text_embed.text_embedder.linear_1.weight",
        "transformer_blocks.0.attn.norm_added_k.weight",
    ),
    original_marks=("img_in.weight", "vector_in.in_layer.weight", "double_blocks.0.img_attn.norm.key_norm.scale"),
    optional=("guidance_in.",),
    swapped=("final_layer.adaLN_modulation.1",),  # shift then scale, where diffusers has scale then shift
    advice=(
        "Put it in Forge's models/Stable-diffusion, or in ComfyUI's models/diffusion_models.",
        "It is the denoiser alone. It also needs the VAE, ae.safetensors (Forge: models/VAE; ComfyUI: models/vae), "
        "and the text encoders clip_l and t5xxl (Forge: models/text_encoder; ComfyUI: models/text_encoders).",
        "In Forge, select all three under `VAE / Text Encoder`.",
    ),
)
