"""The same service on one pool, with an index of who owns each link."""

import forebay


class Pooled:
    def __init__(self, url, organisations, size, store):
        self._pool = forebay.Pool(url, max_connections=size)
        self._links = self._pool.owner_index("links", self._link, organisations, store=store)

    @property
    def evictions(self):
        return self._pool.stats().evictions

    def database(self, organisation):
        return self._pool.connection(organisation)

    def shorten(self, organisation, code, target):
        with forebay.tenant(organisation):
            self._links.claim(code)
            with self._pool.connection() as db:
                db.links.insert_one({"_id": code, "target": target})

    def resolve(self, code):
        owned = self._links.find(code)
        return owned and owned.value["target"]

    def close(self):
        self._pool.close()

    def _link(self, organisation, code):
        with self.database(organisation) as db:
            return db.links.find_one(code)
