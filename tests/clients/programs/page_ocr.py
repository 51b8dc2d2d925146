"""rapidocr finds and reads the lines of a page."""

import json

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

page = Image.new("RGB", (640, 200), "white")
for row, line in enumerate(["The quick brown fox", "Invoice 2048, total 31.75"]):
    ImageDraw.Draw(page).text((30, 30 + 80 * row), line, "black", ImageFont.load_default(40))
result = RapidOCR()(np.array(page))
print(json.dumps([result.txts, [*map(float, result.scores)], result.boxes.tolist()]))
