"""One pass's arguments for each DiT, given the model and the prompt's length."""

from types import SimpleNamespace

import torch
from support.dits.building import DEPTH, HEAD_DIM, HEADS, TEXT, WIDTH, find

TOKENS = 16


def noise(*shape):
    return torch.randn(*shape).bfloat16()


def ones(*shape):
    return torch.ones(*shape, dtype=torch.long)


def ids(tokens, axes=3):
    return torch.arange(tokens)[:, None].repeat(1, axes)


def rope(tokens):
    angles = torch.randn(tokens, HEAD_DIM // 2)
    return angles.cos(), angles.sin()


def usual(*shape, time=torch.float32, more=lambda model, n: {}):
    def inputs(model, n):
        return {
            "hidden_states": noise(1, *shape),
            "encoder_hidden_states": noise(1, n, TEXT),
            "timestep": torch.tensor([500], dtype=time),
            **more(model, n),
        }

    return inputs


def video(channels=16, **options):
    return usual(channels, 1, 8, 8, **options)


def masked(_, n):
    return {"encoder_attention_mask": ones(1, n)}


def pooled(_, n):
    return {"pooled_projections": noise(1, TEXT), "guidance": torch.tensor([3.0]).bfloat16()}


def flux(model, n):
    return {**pooled(model, n), "freqs_cis": rope(n + TOKENS)}


def flux2(model, n):
    return {name: value for name, value in flux(model, n).items() if name != "pooled_projections"}


def causal(_, n):
    caches = find("runtime.layers.kvcache.causal_attention_cache")

    def pair(tokens):
        return noise(1, tokens, HEADS, HEAD_DIM), noise(1, tokens, HEADS, HEAD_DIM)

    def own():
        return caches.CausalSelfAttentionKVCache(*pair(4 * TOKENS), 0 * ones(1), 0 * ones(1))

    return {
        "timestep": torch.tensor([[500.0]]),
        "kv_cache": [own() for _ in range(DEPTH)],
        "crossattn_cache": [caches.CrossAttentionKVCache(*pair(n)) for _ in range(DEPTH)],
    }


def camera(*_):
    return {"c2ws_plucker_emb": noise(1, 6 * 64, 1, 8, 8)}


def causal_camera(model, n):
    # As under Ulysses, where it conditions every block on the camera before the first one runs.
    model._should_cache_cam_conditioner = lambda _: True
    return causal(model, n) | camera()


def cosmos(_, n):
    return {"text_ids": torch.arange(n)[None], "text_mask": ones(1, n), "cache_key": str(n)}


def flux3(model, n):
    key, stream = next(iter(model.sequence.items()))
    return {
        "ctx": noise(1, n, TEXT),
        "ctx_ids": ids(n, 4)[None],
        "vector": noise(1, 768),
        "timesteps_ctx": torch.zeros(1, n),
        key: noise(1, TOKENS, model.in_channels[stream]),
        f"{key}_ids": ids(TOKENS, 4)[None],
        f"{key}_timesteps": torch.full((1, TOKENS), 0.5),
    }


def flux3_image(model, n):
    module = find("runtime.models.dits.flux3_image")
    channels = {module.TEXT: TEXT, **model.in_channels}
    sample = {mode: (noise(n, width), ids(n, 4).float()) for mode, width in channels.items()}
    return {"packed": module.pack([sample], channels)}


def hunyuan3d(_, n):
    return {"x": noise(1, TOKENS, 64), "t": noise(1), "contexts": {"main": noise(1, n, TEXT)}}


def ideogram(_, n):
    module = find("runtime.models.dits.ideogram")
    kinds = [module.LLM_TOKEN_INDICATOR] * n + [module.OUTPUT_IMAGE_INDICATOR] * TOKENS
    return {
        "x": noise(1, len(kinds), 128),
        "t": noise(1),
        "position_ids": ids(len(kinds))[None],
        "segment_ids": ones(1, len(kinds)),
        "indicator": torch.tensor([kinds]),
        "llm_features": noise(1, len(kinds), TEXT),
    }


def joy(_, n):
    return {"vis_freqs_cis": torch.cat(rope(TOKENS), -1)}


def kandinsky_sr(model, _):
    return {
        "hidden_states": noise(1, 1, 8, 8, getattr(model, "visual_embed_dim", 33)),
        "timestep": torch.tensor([500.0]),
        "visual_rope_pos": [torch.arange(n) for n in (1, 4, 4)],
    }


def kandinsky(model, n):
    return {
        **kandinsky_sr(model, n),
        "encoder_hidden_states": noise(1, n, TEXT),
        "pooled_projections": noise(1, TEXT),
        "hidden_states_audio": noise(1, 4, 20),
        "text_rope_pos": torch.arange(n),
    }


def krea(_, n):
    return {
        "encoder_hidden_states": noise(1, n, 12, WIDTH),
        "pos": ids(n + TOKENS)[None].float(),
        "mask": ones(1, n + TOKENS).bool(),
    }


def longcat(_, n):
    return {"img_ids": ids(TOKENS), "txt_ids": ids(n)}


def ltx(_, n):
    return {
        "audio_hidden_states": noise(1, 4, 128),
        "audio_encoder_hidden_states": noise(1, n, TEXT),
        **{"num_frames": 1, "height": 4, "width": 4, "audio_num_frames": 4},
    }


def minimax(_, n):
    total = n + 4 + TOKENS
    text, audio, image = ({"position_ids": p} for p in torch.arange(total).split([n, 4, TOKENS]))

    def packed(tokens):
        return {"cu_seqlens_q": torch.tensor([0, tokens]), "max_seqlen_q": tokens}

    return {
        "x": noise(1, total, 96),
        "audio_x": noise(1, total, 32),
        "prompt_embeds": noise(n, TEXT),
        "img_position_ids": ids(total)[None].float(),
        "unique_timesteps": torch.tensor([0.5]),
        "inverse_indices": 0 * ones(total),
        "update_mask": ones(TOKENS).bool(),
        "token_tags": 0 * ones(total),
        "text_pos_info": text,
        "audio_pos_info": audio,
        "img_pos_info": image,
        "img_pos_for_infer_output_info": image,
        "packed_seq_params": packed(total),
        "refiner_packed_seq_params": packed(n),
    }


def mova(model, _):
    model._init_freqs()
    return {}


def nomas(model, n):
    allocate = find("runtime.models.dits.nomas:NomasCache").allocate
    cache = allocate(model.config, TOKENS, device=torch.get_default_device(), dtype=torch.bfloat16)
    return {"text_mask": ones(1, n).bool(), "cache": cache}


def qwen(_, n):
    return {"freqs_cis": tuple(torch.cat(rope(m), -1) for m in (TOKENS, n)), "txt_seq_lens": [n]}


def qwen21(_, n):
    build = find("runtime.models.dits.qwen_image21:build_layout")
    layout = build([False] * n, [(1, 4, 4)], (16, 56, 56), torch.get_default_device())
    return {"layouts": [{"encoder_seq_len": n, **layout}]}


def z_image(*_):
    return {"freqs_cis": (rope(32), rope(32))}


def wan_animate(model, n):
    grids = ("generation_video", "reference_video", "full_clip")
    clip = SimpleNamespace(
        reference_video_latents=noise(16, 2, 8, 8),
        reference_video_condition=noise(20, 2, 8, 8),
        reference_video_frame_0_image_embeddings=noise(1, 257, 1280),
        prompt_ref_embeddings=noise(n, TEXT),
        generation_condition=noise(20, 3, 8, 8),
        **{
            f"{grid}_grid_sizes": (frames, 4, 4)
            for grid, frames in zip(grids, (3, 2, 3), strict=True)
        },
    )
    return {
        "hidden_states": noise(16, 3, 8, 8),
        "encoder_hidden_states": noise(n, TEXT),
        "encoder_hidden_states_image": noise(1, 257, 1280),
        "timestep": torch.tensor([500.0]),
        "clip_cond": clip,
        "reference_kv": model.build_reference_kv(clip_cond=clip),
    }


def dreams(model, n):
    return {
        "hidden_states": noise(1, 48, 1, 8, 8),
        "timestep": torch.tensor([500.0]),
        "text_kv": model.encode_und_kv(torch.arange(n)[None], ones(1, n))[0],
        "frame_start": 0,
        "fps": 24.0,
        "action_latents": noise(1, 4, 64),
        "action_domain_ids": ones(1),
    }


def dreams_with_history(model, n):
    """The first frame is written to the caches, the last layer's without calling its block."""
    slot, tokens = find("runtime.models.dits.cosmos_dreams:CosmosDreamsKVSlot"), 4 + TOKENS
    arguments = dreams(model, n) | {"text_length": n}
    timestep, text = arguments.pop("timestep"), map(torch.stack, arguments.pop("text_kv"))
    caches = [torch.cat([kv, noise(2, 1, 2 * tokens, HEADS, HEAD_DIM)], 2) for kv in text]

    def slots(end):
        return [slot(*kv[:, :, :end], *(new := kv[:, :, end - tokens : end]), new) for kv in caches]

    model.write_clean_kv(**arguments, kv_slots=slots(n + tokens))
    return arguments | {"timestep": timestep, "kv_slots": slots(n + 2 * tokens), "frame_start": 1}


def sim_auto(model, n):
    """Only keys and values, for which it does not call the last block."""
    tests = find("test.unit.test_cosmos3_sim_auto")
    plan, items, slot_tokens, _ = tests._plan(0, tests.PASS_NOISY, lengths=(n, n))
    build_mask = find("runtime.models.dits.cosmos3_simulation.sim_auto_attention:build_replay_mask")

    def pairs(tokens):
        return [tuple(noise(2, 1, tokens, HEADS, HEAD_DIM)) for _ in range(DEPTH)]

    history = pairs(2 * slot_tokens)
    text = plan.num_key_tokens - 2 * slot_tokens - sum(item.num_tokens for item in items)
    return {
        "items": items,
        "latents": [noise(1, 48, len(i.view_ids) * len(i.frames), 2, 2) for i in items],
        "timestep": None,
        "text_extent": n,
        "und_kv": pairs(text),
        "history_kv": history,
        "mask": build_mask(plan, device=torch.get_default_device(), backend="triton"),
        "rig_view_ids": torch.arange(2),
        "kv_only": True,
    }


def glyphs(_, n):
    return {"encoder_hidden_states": [noise(1, n, TEXT), noise(1, 2, 1472)]}


def magi(_, n):
    packing = find("runtime.pipelines_core.stages.model_specific_stages.magi2.packed_sequence")
    sizes = {"audio_tokens": 4, "text_tokens": n, "device": torch.get_default_device()}
    return {
        "video_latents": noise(TOKENS, 48),
        "audio_latents": noise(4, 64),
        "text_embeds": noise(n, TEXT),
        "layout": packing.build_layout(video_latent_thw=(1, 4, 4), **sizes),
        "coords": packing.build_coords(video_latent_shape=(1, 4, 4), **sizes),
        "timestep": torch.full((TOKENS + 4 + n,), 0.5),
    }


def moss_pair(model, n):
    """Both guidance branches in one pass."""
    texts = {"prepared_conditioning": n, "uncond_conditioning": n + 1}
    return {
        name: model.prepare_conditioning(noise(1, length, TEXT), None, 4, 4, torch.bfloat16)
        for name, length in texts.items()
    }


def praxis(*_):
    return {
        "timestep": noise(1, 2),
        "anchor": noise(1, 8, 1, 2, 2),
        "clean": noise(1, 8, 2, 2, 2),
        "noised_actions": noise(1, 4, 4),
        "action_timestep": torch.full((1, 2), 0.5),
        "proprio": noise(1, 2, 3),
    }


def speech(*_):
    return {
        "ref_latents": noise(1, 16, 1, 8, 8),
        "motion_latents": noise(1, 16, 2, 8, 8),
        "cond_states": noise(1, 16, 1, 8, 8),
        "audio_input": noise(1, 25, 32, 3),
        "motion_frames": (5, 1),
    }


def clean_first_frame(*_):
    return {"timestep": torch.tensor([[0.0] * TOKENS + [500.0] * TOKENS])}


def unet_inputs(_, n):
    text = noise(1, n, 1024)
    return {
        "sample": noise(1, 4, 8, 8),
        "timestep": 5,
        "encoder_hidden_states": text,
        "return_dict": False,
    }


def paint(model, n):
    views = {name: noise(1, 1, 4, 8, 8) for name in ("sample", "normal_imgs", "position_imgs")}
    return {
        **unet_inputs(model, n),
        **views,
        "ref_latents": noise(1, 1, 4, 8, 8),
        "num_in_batch": 1,
        "condition_embed_dict": {},
        "camera_info_gen": ones(1, 1),
        "camera_info_ref": ones(1, 1),
    }


def ming(*_):
    return {"direct_embeddings": noise(1, 2, WIDTH)}
