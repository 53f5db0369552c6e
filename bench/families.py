"""Small, untrained models of many published families, by name."""

import torch
from torch import nn

_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]}
_TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_HUGGING_FACE = {
    "ResNet": _RESNET,
    "RegNet": {"hidden_sizes": [16, 32], "depths": [1, 2], "groups_width": 8},
    "MobileNetV1": {},
    "MobileNetV2": {},
    "MobileViT": {},
    "MobileViTV2": {},
    "EfficientNet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    "Levit": {},
    "SwiftFormer": {},
    "Cvt": {},
    "ViT": _TRANSFORMER,
    "DeiT": _TRANSFORMER,
    "Beit": _TRANSFORMER,
    "Dinov2": _TRANSFORMER,
    "Swin": {"depths": [1, 1, 1, 1]},
    "Swinv2": {"depths": [1, 1, 1, 1]},
    "ConvNext": {"depths": [1, 1, 1, 1]},
    "ConvNextV2": {"depths": [1, 1, 1, 1]},
    "PoolFormer": {},
    "Bit": {"depths": [1, 1, 1, 1]},
    "FocalNet": {"depths": [1, 1, 1, 1]},
    "Segformer": {},
    "Pvt": {},
}
_TORCHVISION = """
    resnet18 resnext50_32x4d densenet121 mobilenet_v2 mobilenet_v3_small efficientnet_b0 mnasnet0_5
    regnet_y_400mf shufflenet_v2_x0_5 googlenet vgg11_bn squeezenet1_1 alexnet convnext_tiny swin_t
    swin_v2_t maxvit_t vit_b_32
"""
_TIMM = """
    resnet18d seresnet18 res2net50_26w_4s resnest14d skresnet18 ecaresnet26t tf_efficientnet_b0
    mobilenetv3_small_100 mobilenetv4_conv_small ghostnet_050 repvgg_a0 mobileone_s0 rexnet_100
    dla34 hrnet_w18_small cspresnet50 ese_vovnet19b_dw dpn68 legacy_xception regnetx_002 mixnet_s
    mobilevit_xxs efficientvit_b0 repvit_m0_9 fastvit_t8 levit_128s tiny_vit_5m_224
    edgenext_xx_small convnext_atto nf_regnet_b0 resnetv2_50 vit_tiny_patch16_224
    deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 beit_base_patch16_224 cait_xxs24_224
    xcit_nano_12_p16_224 pit_ti_224 coatnet_nano_rw_224 coat_lite_tiny gcvit_xxtiny davit_tiny
    pvt_v2_b0 poolformer_s12 mixer_s32_224 halonet26t botnet26t_256 lambda_resnet26t
    crossvit_tiny_240 volo_d1_224 hiera_tiny_224 nest_tiny twins_svt_small convit_tiny mvitv2_tiny
    sequencer2d_s tresnet_m mambaout_femto efficientformerv2_s0 inception_next_atto resnetblur18
    tf_efficientnet_cc_b0_4e
"""
FAMILIES = [
    *(f"torchvision:{name}" for name in _TORCHVISION.split()),
    *(f"timm:{name}" for name in _TIMM.split()),
    *(f"transformers:{name}" for name in _HUGGING_FACE),
]


def build(name: str) -> tuple[nn.Module, int]:
    """The model in eval mode, and the side of its images."""
    library, arch = name.split(":")
    torch.manual_seed(0)
    if library == "timm":
        import timm

        model = timm.create_model(arch)
        return model.eval(), model.pretrained_cfg["input_size"][-1]
    if library == "torchvision":
        import torchvision

        options = {"init_weights": True, "aux_logits": False} if arch == "googlenet" else {}
        return torchvision.models.get_model(arch, **options).eval(), 224
    import transformers

    config = getattr(transformers, f"{arch}Config")(**_HUGGING_FACE[arch])
    return getattr(transformers, f"{arch}ForImageClassification")(config).eval(), 224
