"""Matrix units as data, and their arithmetic. `mxjax.hardware` is the public face."""
