"""python -m tests.fuzz TARGET [libFuzzer's options, such as -max_total_time=60]"""

import importlib
import sys

import atheris

from tests.fuzz import TARGETS

if not set(sys.argv[1:2]) & set(TARGETS):
    sys.exit(f"usage: {__doc__}\ntargets: {' '.join(TARGETS)}")

with atheris.instrument_imports(include=["proxy"]):
    check = importlib.import_module(f"tests.fuzz.{sys.argv[1]}").check

# Inputs are choices for a generator, and short ones make only trivial documents.
atheris.Setup([sys.argv[0], "-len_control=0", "-max_len=1500", "-timeout=60", *sys.argv[2:]], check)
atheris.Fuzz()
