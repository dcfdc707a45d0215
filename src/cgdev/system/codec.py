"""JSON for a job's start. The json package imports re, which costs over half of Python's start.

So this calls the package's own C half. Whatever that does not take, in any release of Python, goes
to the package itself, which also words the errors.
"""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Defaults:
    """The attributes of json.JSONDecoder that the C scanner reads."""

    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


def loads(content: bytes) -> Any:
    try:
        text = content.decode("ascii").rstrip("\n")
        value, end = _json.make_scanner(_Defaults)(text, 0)  # type: ignore[arg-type]
        if end == len(text):
            return value
    except Exception:
        pass
    import json

    return json.loads(content)


def dumps(value: Any) -> bytes:
    """A record is written as the object of its fields."""
    try:
        quote = _json.encode_basestring_ascii
        encode = _json.make_encoder({}, vars, quote, None, ": ", ", ", False, False, True)
        return "".join(encode(value, 0)).encode()
    except Exception:
        import json

        return json.dumps(value, default=vars).encode()
