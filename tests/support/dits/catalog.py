"""Each DiT's class, config and inputs."""

import torch
from support.dits import inputs
from support.dits.building import DEPTH, HEAD_DIM, HEADS, TEXT, WIDTH, Dit, find, tiny_config
from support.dits.inputs import TOKENS, usual, video
from support.releases import RELEASE

_WAN, _WORLD = "wanvideo:WanVideoConfig", "lingbot_world:LingBotWorldVideoConfig"
_COSMOS, _COSMOS_INPUTS = "cosmos3video:Cosmos3VideoConfig", video(48, more=inputs.cosmos)
_JOY, _JOY_INPUTS = "joy_image:JoyImageDiTConfig", usual(TOKENS, 16, 1, 2, 2, more=inputs.joy)
_SANA = {
    "attention_head_dim": HEAD_DIM,
    "num_cross_attention_heads": HEADS,
    "cross_attention_head_dim": HEAD_DIM,
    "cross_attention_dim": WIDTH,
}
_SANA_WM = (
    "sana_wm:SanaWMTransformer3DModel",
    "sana_wm:SanaWMConfig",
    usual(128, 2, 4, 4, more=inputs.masked),
    {**_SANA, "linear_head_dim": HEAD_DIM, "softmax_every_n": 3},
)
_LTX = {
    "cross_attention_dim": WIDTH,
    "audio_num_attention_heads": 2,
    "audio_cross_attention_dim": 128,
}
_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
if not torch.cuda.is_available():  # The experts' kernel has no CPU build.
    _MOE["mlp_only_layers"] = tuple(range(DEPTH))
_MINIMAX = {
    "time_embed_hidden_size": WIDTH,
    "time_embed_dim": 64,
    "adaln_out_features": 18 * WIDTH,
    "final_adaln_out_features": 2 * WIDTH,
}
_SD3 = {"attention_head_dim": HEAD_DIM, "caption_projection_dim": WIDTH}
_FLUX2 = {"timestep_guidance_channels": 256, "mlp_ratio": 3.0, "eps": 1e-6, "rope_theta": 2000}
_BF16 = torch.bfloat16
_CAUSAL = {"video_temporal_causal": True, "unified_3d_mrope_reset_spatial_ids": True}
_MAGI = {
    "text_in_channels": TEXT,
    "dense_intermediate_size": 2 * WIDTH,
    "moe_num_heads": HEADS,
    "moe_num_experts": 8,
    **{f"moe_{kind}expert_intermediate_size": 128 for kind in ("", "shared_", "modality_")},
    "mm_layers": (0,) if torch.cuda.is_available() else tuple(range(DEPTH)),
}


def nomas_model(model_class):
    backend = "auto" if torch.cuda.is_available() else "sdpa"
    return model_class(tiny_config("nomas:NomasConfig"), attention_backend=backend)


def multiview_model(model_class):
    """This and the next need an export's manifest, which SGLang's own tests hold."""
    export = find("test.unit.test_cosmos3_multiview")._transformer_config()
    return model_class(tiny_config(_COSMOS), export)


def dreams_model(model_class):
    export = {
        "cosmos3_nano_sim_bimanual": find("test.unit.test_cosmos_dreams:CHECKPOINT_ARTIFACT"),
        "joint_attn_implementation": "three_way",
        **_CAUSAL,
    }
    return model_class(tiny_config(_COSMOS, action_gen=True), export)


def sim_auto_model(model_class):
    export = find("test.unit.test_cosmos3_sim_auto")._transformer_config()
    export |= _CAUSAL | {"joint_attn_implementation": "multiview"}
    return model_class(tiny_config(_COSMOS, base_fps=30), export)


def magi_preview(model_class):
    if not torch.cuda.is_available():  # It insists on FlashAttention.
        attention = find("runtime.models.dits.magi2_preview:Magi2SinkAttention")
        attention.forward = lambda self, q, k, v, **_: (q * k + v) * self.sinks.T.to(v)
    return model_class(tiny_config("magi2:Magi2PreviewConfig", **_MAGI))


def magi_refiner(model_class):
    module = find("runtime.models.dits.magi2_refiner")
    module.SEQ_BUCKET, attention = 128, module.Magi2BlockGridAttention  # Less padding.
    return model_class(
        tiny_config("magi2:Magi2RefinerConfig", num_query_groups=HEADS, text_in_channels=TEXT),
        attention=attention(num_heads=HEADS, head_dim=HEAD_DIM, dense_fallback=True),
    )


def ideogram_46(model_class):
    return model_class(tiny_config("ideogram:Ideogram4DiTConfig"), {"ref_in_channels": 128})


def praxis_model(model_class):
    """Dense throughout, as the experts' kernel has no CPU build."""
    arch = find("test.unit.test_praxis_dit:_tiny_arch")(
        dim=WIDTH, expert_trunk_dim=WIDTH, expert_dim=WIDTH, head_dim=HEAD_DIM, text_dim=TEXT
    )
    return model_class(find("configs.models.dits.praxis:PraxisDiTConfig")(arch_config=arch))


def unet(model_class):
    config = find("runtime.models.dits.stable_diffusion:StableDiffusionUNetConfig").from_dict
    sizes = {"sample_size": 8, "in_channels": 4, "out_channels": 4, "attention_head_dim": 2}
    return model_class(
        config(
            {
                **sizes,
                "block_out_channels": [32, 32, 64, 64],
                "cross_attention_dim": 1024,
                "down_block_types": [*3 * ["CrossAttnDownBlock2D"], "DownBlock2D"],
                "up_block_types": ["UpBlock2D", *3 * ["CrossAttnUpBlock2D"]],
                "use_linear_projection": True,
                "layers_per_block": 2,
                "norm_num_groups": 8,
                "norm_eps": 1e-5,
            }
        )
    )


DITS = [
    Dit("anima:AnimaTransformer3DModel", "anima:AnimaDiTConfig", video()),
    Dit("cosmos3video:Cosmos3OmniTransformer", _COSMOS, _COSMOS_INPUTS),
    Dit("cosmos3_multiview:Cosmos3MultiviewTransformer", multiview_model, _COSMOS_INPUTS),
    Dit(
        "ernie_image:ErnieImageTransformer2DModel",
        "ernie_image:ErnieImageDitConfig",
        usual(128, 4, 4),
    ),
    Dit("flux:FluxTransformer2DModel", "flux:FluxConfig", usual(TOKENS, 64, more=inputs.flux)),
    Dit(
        "flux_2:Flux2Transformer2DModel",
        "flux:FluxConfig",
        usual(TOKENS, 64, more=inputs.flux2),
        _FLUX2,
    ),
    Dit("flux3:Flux3Transformer", "flux3:Flux3DiTConfig", inputs.flux3),
    Dit("flux3_image:Flux3ImageDiT", "flux3:Flux3DiTConfig", inputs.flux3_image),
    Dit("helios:HeliosTransformer3DModel", "helios:HeliosConfig", video()),
    Dit(
        "hunyuan3d:Hunyuan3D2DiT",
        "hunyuan3d:Hunyuan3DDiTConfig",
        inputs.hunyuan3d,
        {"axes_dim": (HEAD_DIM,)},
    ),
    Dit("hunyuan3d_paint:Hunyuan3DPaintUNet", unet, inputs.paint),
    Dit(
        "hunyuanvideo:HunyuanVideoTransformer3DModel",
        "hunyuanvideo:HunyuanVideoConfig",
        video(more=inputs.pooled),
    ),
    Dit("ideogram:Ideogram4Transformer2DModel", "ideogram:Ideogram4DiTConfig", inputs.ideogram),
    Dit("joy_image:JoyTransformer3DModel", _JOY, _JOY_INPUTS),
    Dit("joy_image:JoyImageEditTransformer3DModel", _JOY, _JOY_INPUTS),
    Dit(
        "kandinsky6:Kandinsky6Transformer3DModel",
        "kandinsky6:Kandinsky6VideoAudioConfig",
        inputs.kandinsky,
        {"time_dim": 64},
    ),
    Dit(
        "kandinsky6_sr:Kandinsky6SRTransformer3DModel",
        "kandinsky6_sr:Kandinsky6SRDitConfig",
        inputs.kandinsky_sr,
        {"time_dim": 64},
    ),
    Dit(
        "krea2:Krea2Transformer2DModel",
        "krea2:Krea2DitConfig",
        usual(TOKENS, 64, more=inputs.krea),
        {"txtdim": WIDTH, "txtheads": HEADS, "txtkvheads": HEADS},
    ),
    Dit(
        "lingbot_video_moe:LingBotVideoTransformer3DModel",
        "lingbot_video_moe:LingBotVideoMoEConfig",
        video(),
        _MOE,
    ),
    Dit("lingbot_world:LingBotWorldTransformer3DModel", _WORLD, video(36, more=inputs.camera)),
    Dit(
        "lingbot_world:CausalLingBotWorldTransformer3DModel",
        _WORLD,
        video(36, more=inputs.causal_camera),
    ),
    Dit(
        "longcat_image:LongCatImageTransformer2DModel",
        "longcat_image:LongCatImageDitConfig",
        usual(TOKENS, 64, more=inputs.longcat),
    ),
    Dit(
        "longlive2:LongLive2Transformer3DModel",
        "longlive2:LongLive2VideoConfig",
        video(48, more=inputs.causal),
    ),
    Dit(
        "ltx_2:LTX2VideoTransformer3DModel",
        "ltx_2:LTX2Config",
        usual(TOKENS, 128, more=inputs.ltx),
        _LTX,
    ),
    Dit(
        "ming_image:MingImageTransformer2DModel",
        "ming_image:MingImageDitConfig",
        video(more=inputs.ming),
    ),
    Dit(
        "minimax_h3:MiniMaxH3DiTModel",
        "minimax_h3:MiniMaxH3DiTConfig",
        inputs.minimax,
        _MINIMAX,
        autocast=False,
    ),
    Dit("moss_image:MOSSImageTransformer", "moss_image:MOSSImageDiTConfig", usual(128, 4, 4)),
    Dit(
        "mova_audio_dit:WanAudioModel",
        "mova_audio:MOVAAudioConfig",
        usual(128, TOKENS, time=_BF16, more=inputs.mova),
        {"patch_size": (1,)},
    ),
    Dit(
        "mova_video_dit:WanModel", "mova_video:MOVAVideoConfig", video(time=_BF16, more=inputs.mova)
    ),
    Dit("nomas:NomasTransformer3DModel", nomas_model, usual(32, 1, 4, 4, more=inputs.nomas)),
    Dit(
        "qwen_image:QwenImageTransformer2DModel",
        "qwenimage:QwenImageDitConfig",
        usual(TOKENS, 64, more=inputs.qwen),
    ),
    Dit(
        "qwen_image21:QwenImage21Transformer2DModel",
        "qwenimage21:QwenImage21DitConfig",
        usual(TOKENS, 64, more=inputs.qwen21),
    ),
    Dit(
        "sana:SanaTransformer2DModel", "sana:SanaConfig", usual(32, 4, 4, more=inputs.masked), _SANA
    ),
    Dit(
        "sana_video:SanaVideoTransformer3DModel",
        "sana_video:SanaVideoConfig",
        video(more=inputs.masked),
        _SANA,
    ),
    Dit(*_SANA_WM),
    Dit(*_SANA_WM, method="forward_long", case="streaming"),
    Dit(
        "sana_wm_refiner_transformer:SanaWMLTX2VideoRefiner",
        "sana_wm_refiner:SanaWMRefinerConfig",
        usual(128, 1, 4, 4),
        {"cross_attention_dim": 128},
    ),
    Dit("stable_diffusion:StableDiffusionUNet2DConditionModel", unet, inputs.unet_inputs),
    Dit(
        "stablediffusion3:SD3Transformer2DModel",
        "stablediffusion3:StableDiffusion3TransformerConfig",
        usual(16, 8, 8, more=inputs.pooled),
        _SD3,
    ),
    Dit(
        "wan_animate_2:WanAnimate2Transformer3DModel",
        "wan_animate_2:WanAnimate2Config",
        inputs.wan_animate,
        {"added_kv_proj_dim": WIDTH},
    ),
    Dit("wanvideo:WanTransformer3DModel", _WAN, video()),
    Dit("zimage:ZImageTransformer2DModel", "zimage:ZImageDitConfig", video(more=inputs.z_image)),
]
_DREAMS = "cosmos_dreams:CosmosDreamsTransformer", dreams_model
DITS += {
    "0.5.23": [Dit(*_DREAMS, inputs.dreams)],
    "1.0.1": [
        Dit(*_DREAMS, inputs.dreams_with_history),
        Dit("cosmos3_sim_auto:Cosmos3SimAutoTransformer", sim_auto_model, inputs.sim_auto),
        Dit(
            "hunyuanvideo:HunyuanVideo15Transformer3DModel",
            "hunyuanvideo:HunyuanVideo15Config",
            video(32, more=inputs.glyphs),
        ),
        Dit("ideogram:Ideogram46Transformer2DModel", ideogram_46, inputs.ideogram),
        Dit("magi2_preview:Magi2PreviewDiT", magi_preview, inputs.magi, autocast=False),
        Dit("magi2_refiner:Magi2RefinerDiT", magi_refiner, inputs.magi, autocast=False),
        Dit(
            "moss_image:MOSSImageTransformer",
            "moss_image:MOSSImageDiTConfig",
            usual(128, 4, 4, more=inputs.moss_pair),
            case="paired",
        ),
        Dit("praxis:PraxisTransformer", praxis_model, usual(8, 4, 2, 2, more=inputs.praxis)),
        Dit(
            "wan_s2v:WanS2VTransformer3DModel",
            "wan_s2v:WanS2VConfig",
            usual(16, 1, 8, 8, more=inputs.speech),
            {"audio_dim": 32, "audio_inject_layers": [0, 2], "text_len": 16},
        ),
        # On a GPU, SGLang modulates these by frame without offload, and by token with it.
        Dit(
            "wanvideo:WanTransformer3DModel",
            _WAN,
            usual(16, 2, 8, 8, more=inputs.clean_first_frame),
            case="image-to-video",
        ),
    ],
}[RELEASE]
