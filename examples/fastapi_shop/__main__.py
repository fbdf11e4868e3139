from pathlib import Path
from tempfile import TemporaryDirectory

import click
import uvicorn

from examples.fastapi_shop.app import create_app


@click.command()
@click.option("--url", help="Existing databases, with {tenant} in the name. Default: temporary SQLite files.")
@click.option("--tenant", "tenants", multiple=True, default=["acme", "globex"], show_default=True)
@click.option("--port", default=8000, show_default=True)
def main(url, tenants, port):
    """Serve the shop on 127.0.0.1."""
    with TemporaryDirectory() as directory:
        if url is None:
            url = f"sqlite:///{directory}/{{tenant}}.db"
            for tenant in tenants:
                Path(directory, f"{tenant}.db").touch()
        uvicorn.run(create_app(url, tenants), port=port)


main()
