"""The published encoders and VAEs. `docs/plan.md` says which figures are counted or fitted."""

from dataclasses import replace

from sglang_chunkflow.simulator.architecture import VALUE_BYTES, Dit
from sglang_chunkflow.simulator.parts import Encoder, Parts, Tiling, Vae, VaeCache

T5 = Encoder(24, 192_946_176, 131_602_432, 512)
UMT5 = Encoder(24, 192_948_224, 1_050_152_960, 512, is_outer_on_host=True)
CLIP = Encoder(12, 7_087_872, 38_006_016, 77)
CLIP_VISION = Encoder(32, 19_677_440, 2_398_720, 257)
LLAMA = Encoder(32, 218_112_000, 525_602_816, 256, is_fp16=True)
QWEN_VL = Encoder(28, 233_057_792, 1_136_078_080, 128), Encoder(32, 19_702_200, 0, 0)
QWEN3 = Encoder(36, 100_930_816, 388_958_720, 512)
# Without their vision towers.
MISTRAL = Encoder(40, 555_755_520, 1_342_182_400, 512, is_streamed_by_us=False)
GEMMA = Encoder(48, 224_148_992, 1_006_882_560, 1024, is_streamed_by_us=False)
# Its text connectors, audio VAE and vocoder.
_LTX2_OTHER_VALUES = 1_431_475_200 + 53_248_146 + 55_592_802

# SGLang holds Wan's weights in FP32. It decodes in BF16, but Wan2.2 in FP32, which is slower.
WAN_VAE = Vae(4 * 126_892_531, 9.3e6, 11_500, 12, cache=VaeCache(4_730, (192, 192), 32 * 192))
A14B_VAE = Vae(
    WAN_VAE.weight_bytes, 2 * 9.3e6, 20_200, 12, cache=VaeCache(9_460, (384, 384), 12_300)
)
# Wan2.1's on SGLang 0.5.23, or with `quality` set to `exact`. Its cache is then in FP32.
EXACT_WAN_VAE = replace(
    WAN_VAE, frame_pixel_bytes=17_200, cache=VaeCache(9_460, (384, 384), 10_000)
)
WAN22_VAE = Vae(4 * 704_688_668, 1.7 * 20e6, 17_200, 12, cache=VaeCache(7_140, (512, 256), 11_800))
# Wan's, for one frame where that works on four.
QWEN_VAE = Vae(
    2 * 126_892_531,
    11.1e6,
    EXACT_WAN_VAE.frame_pixel_bytes // 4,
    12,
    cache=VaeCache(4_730, (192, 192), 8 * 192),
)
FLUX_VAE = Vae(2 * 83_819_683, 10e6, 1_600, 12)
# Only its decoder is loaded, whose FLOPs take 2.3 times as long as the others'.
HUNYUAN_VAE = Vae(
    2 * 146_136_339, 2.3 * 17.7e6, 4_600, 6, 4_320, sides=Tiling(256, 192), frames=Tiling(17, 12)
)
# As HunyuanVideo's, for half as many channels and one value of its last level to 16 pixels.
LTX2_VAE = Vae(2 * 1_222_479_601, 1.3e6, 0, 12, 4_320 // 32, sides=Tiling(512, 448))
# Every Wan encodes in FP32, so it may take more to encode an image than to decode the clip.
_WAN_INPUT_VAE = Vae(0, 2 * 5.5e6, 14_900, 12, cache=VaeCache(5_690, (384, 384), 10_750))
# The decoder's figures, scaled by the two networks' counts.
_QWEN_INPUT_VAE = Vae(0, 6.9e6, 2_400, cache=QWEN_VAE.cache)

_USUAL = {
    "flux": Parts((CLIP, T5), FLUX_VAE),
    "hunyuan": Parts((LLAMA, replace(CLIP, is_fp16=True)), HUNYUAN_VAE),
    "qwen-image": Parts(QWEN_VL, QWEN_VAE),
    "z-image": Parts((QWEN3,), FLUX_VAE),
    "flux2": Parts((MISTRAL,), FLUX_VAE),
    "ltx-2": Parts((GEMMA,), LTX2_VAE, other_bytes=VALUE_BYTES * _LTX2_OTHER_VALUES),
}
# By class, for a pipeline of another family.
VAES = {
    "AutoencoderKL": FLUX_VAE,
    "AutoencoderKLFlux2": FLUX_VAE,
    "AutoencoderKLWan": WAN_VAE,
    "AutoencoderKLQwenImage": QWEN_VAE,
    "AutoencoderKLHunyuanVideo": HUNYUAN_VAE,
    "AutoencoderKLLTX2Video": LTX2_VAE,
}


def usual_parts(dit: Dit) -> Parts:
    """Those that a known family's first model was published with."""
    if dit.family != "wan":
        return replace(_USUAL[dit.family], input_vae=_QWEN_INPUT_VAE if dit.input_tokens else None)
    if dit.side == 32:
        return Parts((UMT5,), WAN22_VAE)
    encoders = (UMT5, CLIP_VISION) if dit.image_tokens else (UMT5,)
    vae = A14B_VAE if dit.transformers > 1 else WAN_VAE
    return Parts(encoders, vae, input_vae=_WAN_INPUT_VAE if dit.takes_images else None)
