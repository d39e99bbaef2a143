"""What is known of each site, and how it is shown."""
