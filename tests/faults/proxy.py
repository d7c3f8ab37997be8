"""A loopback proxy that can go silent without hanging up, as a frozen server or a lost route does."""

import math
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, url):
        self._upstream = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._upstream}", f":{self._listener.getsockname()[1]}")
        self.is_stalled = threading.Event()
        self.lost_replies = 0
        self._sockets = set()
        self.restore()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.hang_up()

    def hang_up(self):
        self._close([self._listener, *self._sockets])

    def cut(self):
        """Close the open connections, and keep accepting new ones."""
        self._close(list(self._sockets))

    def _close(self, sockets):
        for one in sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()
            self._sockets.discard(one)

    def stall(self, *, after_bytes=0, for_all=True):
        """Stall a connection after that many bytes. With `for_all`, later ones get no response at all."""
        self._limit, self._spreads, self._words = after_bytes, for_all, None

    def stall_at(self, words):
        """Stall a connection at the response that contains these bytes."""
        self._spreads, self._words = False, words

    def lose_replies(self, is_lost):
        """Deliver every request, and hang up in place of a response whenever `is_lost()`."""
        self._is_lost = is_lost

    def restore(self):
        """Forward new connections normally. Those that have stalled stay silent."""
        self.stall(after_bytes=math.inf)
        self.lose_replies(lambda: False)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self._sockets.add(client)
                if not self._limit:
                    self.is_stalled.set()
                    continue
                try:
                    server = socket.create_connection(("127.0.0.1", self._upstream))
                except OSError:
                    self._close([client])
                    continue
                self._sockets.add(server)
                finished = []
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pass_on, args=(*ends, finished), daemon=True).start()

    def _pass_on(self, source, sink, is_answer, finished):
        passed = 0
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(16384):
                passed += len(data)
                if is_answer and (passed > self._limit or (self._words and self._words in data)):
                    if self._spreads:
                        self._limit = 0
                    self.is_stalled.set()
                    return
                if is_answer and self._is_lost():
                    self.lost_replies += 1
                    raise ConnectionAbortedError
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
            finished.append(source)
            if len(finished) == 2:
                self._close(finished)
        except OSError:
            # One end has gone, and the other must hear of it.
            self._close([source, sink])
