"""`python -m mxjax`."""

from mxjax.cli import app

if __name__ == "__main__":
    app(prog_name="mxjax")
