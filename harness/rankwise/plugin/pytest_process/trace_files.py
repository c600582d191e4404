"""Names the file of an item's trace."""

import hashlib
import re

# A path and names, with no dot but that of ".py", and then any parameters.
_PLAIN_ID = re.compile(r"[\w/-]+\.py(::\w+)+(\[[\w.\[\]-]*\])?")
_MOST_BYTES = 200


def trace_name(nodeid: str) -> str:
    """The id with dots for its separators. Where two ids could then look alike, a hash is added."""
    name = nodeid.replace("::", ".").replace("/", ".")
    if not _PLAIN_ID.fullmatch(nodeid) or len(name.encode()) > _MOST_BYTES:
        readable = re.sub(r"[^\w.\[\]-]+", "_", name)[-48:]
        digest = hashlib.sha256(nodeid.encode(errors="backslashreplace")).hexdigest()
        name = f"{readable}-{digest[:8]}"
    return f"{name}.json"
