"""ddddocr reads a few characters with each of its models, and finds their boxes."""

import io
import json

from ddddocr import DdddOcr
from PIL import Image, ImageDraw, ImageFont


def picture(text):
    image, file = Image.new("RGB", (40 * len(text), 64), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((10, 6), text, "black", ImageFont.load_default(44))
    image.save(file, "PNG")
    return file.getvalue()


readers = DdddOcr(show_ad=False), DdddOcr(beta=True, show_ad=False)
texts = [reader.classification(picture(text)) for reader in readers for text in ("k7m3", "a4b8d2")]
print(json.dumps([texts, DdddOcr(det=True, ocr=False, show_ad=False).detection(picture("k7m3"))]))
