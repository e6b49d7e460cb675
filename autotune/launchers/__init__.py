"""Start and remove servers, here or over SSH."""
