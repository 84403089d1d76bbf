"""One machine's scorer over HTTP: the server, and the client that `scorer: URL` opens."""
