"""Data as the page holds it: gzipped, in base64, so that no name in it can be read as markup."""

import base64
import gzip


def pack(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()
