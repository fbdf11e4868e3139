"""The faults as somebody trying the feature would cause them: small pools, a second or two, no middleware."""
