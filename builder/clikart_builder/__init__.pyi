from .own_build import export as export
from .own_build import optimization_profiles as optimization_profiles
from .pipeline import build as build
from .pipeline import generate_kv_input_specs as generate_kv_input_specs
from .verification.runner import ClikartRunner as ClikartRunner
