"""A checkout whose payment call sits inside its transaction, and the cure."""
