"""`hf-paged eval`: lm-eval's own command line, with `PagedLM` as its default model."""

import importlib
import importlib.util
import sys
from pathlib import Path
from unittest import mock


def run(argv: list[str]) -> int:
    if importlib.util.find_spec("lm_eval") is None:
        print("hf-paged: eval needs lm-eval: pip install lm-eval", file=sys.stderr)
        return 2
    import yaml
    from lm_eval._cli import HarnessCLI
    from lm_eval.utils import setup_logging

    setup_logging()
    harness = HarnessCLI()
    with mock.patch.object(sys, "argv", ["hf-paged eval", *argv]):  # which is all that its parser reads
        arguments = harness.parse_args()
    if arguments.command == "run":
        importlib.import_module("hf_paged.evaluation")
        config = yaml.safe_load(Path(arguments.config).read_bytes()) if arguments.config else None
        arguments.model = arguments.model or (config or {}).get("model") or "hf-paged"
    harness.execute(arguments)
    return 0
