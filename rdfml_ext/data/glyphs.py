"""A many-class image set that needs no download: characters in the fonts that matplotlib ships."""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rdfml_ext.data.image_set import ImageSet

# Latin, Greek and Cyrillic letters, digits and signs, less those that look alike.
_CHARACTERS = (
    "ABCDEFGHJKLMNPQRSTUVWXYZabdefghikmnqrty2345679"
    "ΓΔΘΛΞΠΣΦΨΩαβδζηλμξπςσφψω"
    "БДЖИЙЛЦЧШЪЫЭЮЯЂЉЊЏ"
    "@#$%&?£¥§¶±÷"
)
_FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSansMono",
    "DejaVuSerif",
    "DejaVuSerif-Bold",
    "STIXGeneral",
)
_CANVAS, _SIZE = 64, 32


def draw_glyphs(per_class: int = 100, seed: int = 0) -> ImageSet:
    """100 classes of 32-pixel images, varied in font, size, place, angle and colour."""
    import matplotlib

    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    fonts = [
        ImageFont.truetype(folder / f"{name}.ttf", size) for name in _FONTS for size in (40, 46, 52)
    ]
    rng = random.Random(seed)

    def draw(character: str) -> Image.Image:
        paper, ink = (tuple(rng.randint(*span) for _ in "rgb") for span in ((150, 255), (0, 110)))
        image = Image.new("RGB", (_CANVAS, _CANVAS), paper)
        x, y = (_CANVAS / 2 + rng.uniform(-6, 6) for _ in "xy")
        ImageDraw.Draw(image).text((x, y), character, ink, rng.choice(fonts), anchor="mm")
        turned = image.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR, fillcolor=paper)
        return turned.reduce(_CANVAS // _SIZE)

    labels = [character for character in _CHARACTERS for _ in range(per_class)]
    return ImageSet(np.stack([np.asarray(draw(character)) for character in labels]), labels)
