"""SCRAM's key derivation. It is slow on purpose, and has the same result at each connect of a login."""

import hashlib
from functools import lru_cache

derive_key = lru_cache(maxsize=4096)(hashlib.pbkdf2_hmac)
