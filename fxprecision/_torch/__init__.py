"""Every use of a private or unstable torch API, by subject. `tests/private_apis` tests them."""
