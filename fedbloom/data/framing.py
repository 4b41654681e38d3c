"""The resize and centre crop with which a pretrained model was published."""

from typing import Any, NamedTuple

from PIL import Image

_LONGEST = 16  # times the shorter side. A thin strip would be enlarged to gigabytes


class Framing(NamedTuple):
    shorter_side: int  # after resizing
    crop: int
    interpolation: str

    def apply(self, images: Any) -> Any:
        """To a PIL image, or to a batch of tensors from 0 to 1."""
        from torchvision.transforms import InterpolationMode, functional

        sides = functional.get_dimensions(images)[1:]
        images = functional.center_crop(images, [min(s, _LONGEST * min(sides)) for s in sides])
        mode = InterpolationMode(self.interpolation)
        images = functional.resize(images, [self.shorter_side], mode, antialias=True)
        images = functional.center_crop(images, [self.crop])
        return images if isinstance(images, Image.Image) else images.clamp(0, 1)
