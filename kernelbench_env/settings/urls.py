"""URLs as people type them, and as they may be shown."""

import re
from urllib.parse import urlsplit


def checked_url(text: str) -> str:
    """With a scheme in lower case, and without doubled or trailing slashes."""
    scheme, rest = "http", text.strip()
    if typed := re.match(r"([a-z]+):/+", rest, re.IGNORECASE):
        scheme, rest = typed[1].lower(), rest[typed.end() :]
    url = f"{scheme}://{re.sub('/+', '/', rest).rstrip('/')}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s?#]", url):
        raise ValueError("expected a URL such as http://localhost:8000, without a query")
    return url


def api_root(url: str) -> str:
    """An inference server's URL, less the endpoint that a copied `curl` example ends in."""
    path = urlsplit(url).path
    root = re.sub(r"/(chat/completions|completions|generate)$", "", path, flags=re.IGNORECASE)
    return url.removesuffix(path) + re.sub(r"/V1$", "/v1", root)


def without_credentials(text: str) -> str:
    """The text, less the `user:password@` of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
