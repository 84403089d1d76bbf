"""URLs as people type them, and as they may be shown."""

import re
from urllib.parse import urlsplit


def checked_url(text: str) -> str:
    """With a scheme, and without a trailing slash."""
    text = text.strip()
    url = (text if "://" in text else f"http://{text}").rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s?#]", url):
        raise ValueError("expected a URL such as http://localhost:8000, without a query")
    return url


def without_credentials(text: str) -> str:
    """The text, less the `user:password@` of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
