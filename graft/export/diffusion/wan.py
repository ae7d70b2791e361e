"""Wan 2.1 and 2.2: from text, from images, and VACE."""

from graft.export.diffusion.family import DiffusionFamily, within

_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_TO_IMAGE = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_BLOCK = {
    **within("self_attn.", "attn1.", _ATTENTION),
    **within("cross_attn.", "attn2.", _ATTENTION | _TO_IMAGE),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}
_CONDITIONS = {
    "time_embedding.0": "time_embedder.linear_1",
    "time_embedding.2": "time_embedder.linear_2",
    "time_projection.1": "time_proj",
    "text_embedding.0": "text_embedder.linear_1",
    "text_embedding.2": "text_embedder.linear_2",
    "img_emb.proj.0": "image_embedder.norm1",
    "img_emb.proj.1": "image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "image_embedder.ff.net.2",
    "img_emb.proj.4": "image_embedder.norm2",
    "img_emb.emb_pos": "image_embedder.pos_embed",
}

WAN = DiffusionFamily(
    name="Wan",
    table={
        "patch_embedding": "patch_embedding",
        "vace_patch_embedding": "vace_patch_embedding",
        **within("", "condition_embedder.", _CONDITIONS),
        **within("blocks.N.", "blocks.N.", _BLOCK),
        **within("vace_blocks.N.", "vace_blocks.N.", _BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}),
        "head.modulation": "scale_shift_table",
        "head.head": "proj_out",
    },
    diffusers_marks=("patch_embedding.weight", "condition_embedder.time_proj.weight"),
    original_marks=("patch_embedding.weight", "head.modulation"),
    optional=("img_emb.", "_img", "vace_patch_embedding", "before_proj", "norm3"),
    unused=("attn2.norm_added_q",),
    advice=(
        "Put it in ComfyUI's models/diffusion_models.",
        "It is the denoiser alone. It also needs Wan's VAE (models/vae) and the text encoder umt5_xxl "
        "(models/text_encoders). Wan 2.1 from images needs clip_vision_h too (models/clip_vision).",
    ),
)
