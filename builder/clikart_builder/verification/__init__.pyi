from .compare import verify_bundle as verify_bundle
from .report import Report as Report
from .source import verify as verify
