"""Fine-tunes a model through the C API, with only the standard library. Ctrl-C ends it early, and
what has been learnt by then is saved.

usage: finetune.py LIBRONDO MODEL OUT [DEVICES]
"""

import ctypes as c
import json
import signal
import sys
import threading
from typing import Any

OK, CANCELLED = 0, 5


class Step(c.Structure):  # the start of rondo_step
    _fields_ = [
        ("size", c.c_size_t),
        ("step", c.c_int64),
        ("total_steps", c.c_int64),
        ("tokens", c.c_int64),
        ("loss", c.c_double),
    ]


class Evaluation(c.Structure):
    _fields_ = [
        ("size", c.c_size_t),
        ("tokens", c.c_int64),
        ("label_tokens", c.c_int64),
        ("loss", c.c_double),
    ]


library_path, source, out, devices = [*sys.argv[1:], "auto"][:4]
library = c.CDLL(library_path)
library.rondo_last_error.restype = c.c_char_p


def call(name: str, *arguments: Any) -> None:
    encoded = [each.encode() if isinstance(each, str) else each for each in arguments]
    if library[f"rondo_{name}"](*encoded) not in (OK, CANCELLED):
        sys.exit(library.rondo_last_error().decode(errors="replace"))


def evaluate() -> float:
    result = Evaluation(size=c.sizeof(Evaluation))
    call("evaluate", model, options, c.byref(result))
    return float(result.loss)


interrupted = threading.Event()
signal.signal(signal.SIGINT, lambda *_: interrupted.set())
# Callbacks must be kept alive for as long as the options are used.
should_stop = c.CFUNCTYPE(c.c_int32, c.c_void_p)(lambda _: interrupted.is_set())
on_log = c.CFUNCTYPE(None, c.c_void_p, c.c_int32, c.c_char_p)(
    lambda _, level, message: print(message.decode(errors="replace"))
)
on_step = c.CFUNCTYPE(None, c.c_void_p, c.POINTER(Step))(
    lambda _, step: print(f"step {step[0].step} of {step[0].total_steps}: loss {step[0].loss:.4f}")
)

options, model = c.c_void_p(), c.c_void_p()
call("options_create", c.byref(options))
for name, value in {"devices": devices, "batch-size": "8", "lr": "5e-5"}.items():
    call("options_set", options, name, value)
rows = [json.dumps({"text": f"Twice {n} is {2 * n}."}).encode() for n in range(64)]
call("options_set_rows", options, "data", (c.c_char_p * len(rows))(*rows), c.c_size_t(len(rows)))
call("options_on_log", options, on_log, None)
call("options_on_step", options, on_step, None)

call("load", source, options, c.byref(model))
call("options_should_stop", options, should_stop, None)
before = evaluate()
call("train", model, options, None)
call("save", model, out, options)
after = evaluate()
call("model_free", model)
library.rondo_options_free(options)
print(f"loss {before:.4f} -> {after:.4f}")
sys.exit(0 if interrupted.is_set() or after < before else 1)
