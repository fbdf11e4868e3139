"""Who the tenant is, and where its data lives."""
