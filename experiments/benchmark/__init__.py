"""Times mxjax beside Qwix, torchao and MMA-Sim."""
