"""torchvision's Mask R-CNN, which torch.export rejects.

torchderby run examples/mask_rcnn.py --weights synthetic --partial
"""

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn


def build() -> tuple[torch.nn.Module, tuple[list[torch.Tensor]]]:
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(
        weights_backbone=None, min_size=320, max_size=480, rpn_post_nms_top_n_test=100, box_detections_per_img=20
    )
    return model.eval(), ([torch.rand(3, 320, 480)],)
