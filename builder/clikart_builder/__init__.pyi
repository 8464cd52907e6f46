from .pipeline import build as build
from .pipeline import generate_kv_input_specs as generate_kv_input_specs
from .verification.runner import ClikartRunner as ClikartRunner
