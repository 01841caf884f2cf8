"""Black-box checks of an HTTP/1.1 reverse proxy for streaming applications."""
