"""Importing this module works around https://github.com/python/cpython/issues/148594.

A broken pipe stays in OpenSSL's error queue, and Python then reports it for the thread's next TLS
connection, so Dask drops healthy workers.
"""

import ssl
from contextlib import suppress
from functools import wraps


def clear_queue_on_error(method):
    @wraps(method)
    def call_method(*arguments, **keywords):
        try:
            return method(*arguments, **keywords)
        except ConnectionError:
            with suppress(ssl.SSLError):  # This failure empties the queue.
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("invalid")
            raise

    return call_method


for name in "read", "send", "do_handshake":
    setattr(ssl.SSLSocket, name, clear_queue_on_error(getattr(ssl.SSLSocket, name)))
