import sys

from flask import Flask
from werkzeug.serving import make_server

from fiamme import SyncBus

app, bus = Flask(__name__), SyncBus()
bus.incidents()  # so the broker and the ledger are open when gunicorn forks


@app.get("/<int:n>")
def echo(n):
    return bus.request("echo", n, tenant=f"t{n % 3}")


if __name__ == "__main__":
    make_server("127.0.0.1", 0, app, threaded=True, fd=int(sys.argv[1])).serve_forever()
