"""Recording the experts that routers choose, and making them choose given ones."""
