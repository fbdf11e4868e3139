"""What `doctor` and `top` gather, and how they show it."""
