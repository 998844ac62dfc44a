"""One adapter per framework or protocol, and conversion between them."""
