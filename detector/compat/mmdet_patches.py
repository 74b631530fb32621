"""Keeping mmdet's boxes in fp32 on their way to our ops. Under autocast it rounds them to half in two places."""

import functools
from typing import Any

from torch import Tensor

from detector.ops.tensors import wide_dtype
from detector.runtime.torch_private import plain_torch_function, tree_map_only


def apply() -> None:
    """Patch `mmdet.models`, which has just been imported."""
    from mmdet import version_info
    from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
    from mmdet.models.roi_heads import SingleRoIExtractor

    if version_info < (3,):  # these methods are mmdet 3's
        return
    extract, predict = SingleRoIExtractor.forward, BaseDenseHead.predict_by_feat

    @functools.wraps(extract)
    def forward(self: Any, feats: Any, rois: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The extractor begins with `rois.type_as(feats[0])`."""
        return extract(self, feats, rois.as_subclass(_WideBoxes), *args, **kwargs)

    @functools.wraps(predict)
    def predict_by_feat(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A dense head makes its anchors, and decodes its boxes, in the dtype of its predictions."""
        return predict(self, *tree_map_only(Tensor, _widened, args), **kwargs)

    SingleRoIExtractor.forward, BaseDenseHead.predict_by_feat = forward, predict_by_feat


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype)) if tensor.is_floating_point() else tensor


class _WideBoxes(Tensor):
    """Boxes whose `type_as` never goes below fp32. Every operation on them gives a plain tensor."""

    __torch_function__ = plain_torch_function  # type: ignore[assignment]

    def type_as(self, other: Tensor) -> Tensor:
        return self.as_subclass(Tensor).to(wide_dtype(other.dtype))
