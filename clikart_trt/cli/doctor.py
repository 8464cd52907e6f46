"""`clikart-trt doctor`."""

import json
from typing import Annotated

import typer


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check this host, try each backend, and say what to install."""
    from clikart_builder import build
    from clikart_trt.cli.doctor_checks import diagnose

    findings = []
    for finding in diagnose(build):
        findings.append(finding)
        if not as_json:
            print(f"{finding.subject:13} {finding.status:7} {finding.detail}", flush=True)
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=1))
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)
