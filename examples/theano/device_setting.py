"""Run with an empty environment: Theano must still be set to the GPU."""

import json

import theano

wanted = theano.config.device.startswith("cuda")
detail = f"Under env -i, Theano's device is {theano.config.device}."
print(json.dumps({"name": "device-setting", "status": "pass" if wanted else "fail", "detail": detail}))
