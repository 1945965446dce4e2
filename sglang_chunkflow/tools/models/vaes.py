"""VAEs, at the published size or narrow. Both have the same latents and compression."""

import diffusers
from torch import nn


def wan21(small: bool) -> nn.Module:
    if small:
        return diffusers.AutoencoderKLWan(base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1)
    return diffusers.AutoencoderKLWan()


def wan22(small: bool) -> nn.Module:
    """Folds 2x2 pixels into 12 channels first, which makes the compression 16x."""
    return diffusers.AutoencoderKLWan(
        base_dim=8 if small else 160,
        decoder_base_dim=8 if small else 256,
        num_res_blocks=1 if small else 2,
        is_residual=True,
        patch_size=2,
        in_channels=12,
        out_channels=12,
        scale_factor_spatial=16,
        z_dim=48,
        # The published statistics describe trained latents, and cost the same to apply.
        latents_mean=[0.0] * 48,
        latents_std=[1.0] * 48,
    )


def flux(small: bool) -> nn.Module:
    return diffusers.AutoencoderKL(
        block_out_channels=[8, 8, 16, 16] if small else [128, 256, 512, 512],
        layers_per_block=1 if small else 2,
        norm_num_groups=4 if small else 32,
        down_block_types=4 * ["DownEncoderBlock2D"],
        up_block_types=4 * ["UpDecoderBlock2D"],
        latent_channels=16,
        sample_size=1024,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def hunyuan(small: bool) -> nn.Module:
    return diffusers.AutoencoderKLHunyuanVideo(
        block_out_channels=[8, 8, 16, 16] if small else [128, 256, 512, 512],
        layers_per_block=1 if small else 2,
        norm_num_groups=4 if small else 32,
    )


def qwen_image(small: bool) -> nn.Module:
    if not small:
        return diffusers.AutoencoderKLQwenImage()
    return diffusers.AutoencoderKLQwenImage(base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1)
