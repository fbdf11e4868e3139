"""The service as it is often first written. Do not copy it."""

import threading
from collections import OrderedDict
from contextlib import nullcontext

import pymongo


class CachedClients:
    def __init__(self, url, organisations, size):
        self.evictions = 0
        self._url, self._organisations, self._size = url, organisations, size
        self._clients = OrderedDict()
        self._lock = threading.Lock()

    def database(self, organisation):
        evicted = None
        with self._lock:
            if organisation not in self._clients:
                self._clients[organisation] = pymongo.MongoClient(self._url.replace("{tenant}", organisation))
            self._clients.move_to_end(organisation)
            client = self._clients[organisation]
            if len(self._clients) > self._size:
                _, evicted = self._clients.popitem(last=False)
                self.evictions += 1
        if evicted is not None:
            evicted.close()  # whoever is still using it fails
        return nullcontext(client.get_default_database())

    def shorten(self, organisation, code, target):
        with self.database(organisation) as db:
            db.links.insert_one({"_id": code, "target": target})

    def resolve(self, code):
        for organisation in self._organisations:
            with self.database(organisation) as db:
                if link := db.links.find_one(code):
                    return link["target"]
        return None

    def close(self):
        for client in self._clients.values():
            client.close()
