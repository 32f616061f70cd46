"""One adapter for each kind of server, behind the interface of `openai.Server`."""
