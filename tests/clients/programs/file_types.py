"""magika names the types of some files."""

import json

from magika import Magika

SAMPLES = [
    b"import sys\n\ndef main():\n    for line in sys.stdin:\n        print(line.upper())\n\nmain()\n",
    b'#include <stdio.h>\nint main(void) {\n    printf("hello\\n");\n    return 0;\n}\n',
    b"<!DOCTYPE html><html><head><title>Hello</title></head><body><p>Some text</p></body></html>",
    json.dumps({"rows": [{"id": n, "square": n * n} for n in range(40)]}).encode(),
]
results = map(Magika().identify_bytes, SAMPLES)
print(json.dumps([[str(result.output.label), result.score] for result in results]))
