"""Detection of a file's annotation format from its first bytes."""

import re
from pathlib import Path

HEAD_BYTES = 2**16

_CONFIG_SIGNATURES = {
    "yolo-config": re.compile(rb"""(?m)^[ \t{"']*(names["']?\s*[:=]|train["']?\s*[:=].*[/\\.])""")
}
FORMAT_SIGNATURES = {
    ".txt": {"yolo": re.compile(rb"(?m)^[ \t]*\d[\d.e+]*([ \t,;]+[-+.\d][-+.\deE]*){4}")},
    ".xml": {
        "voc": re.compile(rb"\A(?:(?!<\w).)*<annotation[\s>]", re.DOTALL),
        "cvat": re.compile(rb"\A(?:(?!<\w).)*<annotations[\s>]", re.DOTALL),
    },
    ".json": {
        "labelme": re.compile(rb'"(shapes|imagePath|imageData)"\s*:'),
        "label-studio": re.compile(
            rb'(?s)\A\s*(?:\[\s*\{.*"(?:result|original_width|annotation_id|\w+labels|drafts)"\s*:'
            rb'|\{(?=.*"result"\s*:\s*\[)(?=.*"original_width").*"data"\s*:\s*\{)'
        ),
        "coco": re.compile(rb'(?s)\A\s*\{.*"(images|annotations)"\s*:\s*\['),
    },
    ".yaml": _CONFIG_SIGNATURES,
    ".yml": _CONFIG_SIGNATURES,
    ".data": _CONFIG_SIGNATURES,
}


def detect_format(file: Path) -> str | None:
    """Return the name of the format whose signature `file` matches, or None."""
    if not (signatures := FORMAT_SIGNATURES.get(file.suffix.lower())):
        return None
    try:
        with file.open("rb", buffering=0) as stream:
            head = stream.read(HEAD_BYTES)
    except OSError:
        return None
    # Signatures are ASCII. Drop BOMs and NULs to match UTF-16 too: its reader reports the error.
    head = head.translate(None, b"\x00\xef\xbb\xbf\xfe\xff").replace(b"\r", b"\n")
    return next((name for name, pattern in signatures.items() if pattern.search(head)), None)
