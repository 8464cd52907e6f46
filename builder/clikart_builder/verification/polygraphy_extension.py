"""Adds `--clikart` to `polygraphy run`. Polygraphy imports this on every run, so it stays light.

polygraphy run model.onnx --clikart --clikart-bundle BUNDLE --onnxrt --atol 1e-3
"""

from argparse import Namespace

from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import DataLoaderArgs, ModelArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import Script, inline, make_invocable, safe


class ClikartRunnerArgs(BaseRunnerArgs):
    """clikart-trt Inference: running a clikart-trt bundle.

    Depends on:

        - DataLoaderArgs
        - ModelArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "clikart-trt", "clikart"

    def add_parser_args_impl(self) -> None:
        self.group.add_argument(
            "--clikart-bundle", help="The bundle that was built from the model."
        )
        self.group.add_argument(
            "--clikart-backend", help="The backend to run it on. Default: auto."
        )
        self.group.add_argument("--clikart-kv-dtype", help="The cache's type, such as fp8.")

    def parse_impl(self, args: Namespace) -> None:
        self.bundle = args.clikart_bundle
        self.backend = args.clikart_backend
        self.kv_dtype = args.clikart_kv_dtype

    def add_to_script_impl(self, script: Script) -> None:
        if self.bundle is None:
            G_LOGGER.critical("--clikart needs --clikart-bundle: the folder that `build` wrote.")
        script.add_import(imports=["ClikartRunner"], frm="clikart_builder")
        runner = script.add_loader(
            make_invocable(
                "ClikartRunner", self.bundle, backend=self.backend, kv_dtype=self.kv_dtype
            ),
            "clikart_runner",
        )
        script.add_runner(safe("{}", runner))

        loader = self.arg_groups[DataLoaderArgs]
        if loader.is_using_random_data() and not self.arg_groups[ModelArgs].input_shapes:
            # Polygraphy's random masks and positions fit no decoder, and it has no hook for
            # an extension's own inputs.
            feeds = inline(safe("{}.sample_feeds({})", runner, loader.seed or 0))
            loader.add_to_script = lambda _script: feeds


def argument_groups() -> list[BaseRunnerArgs]:
    return [ClikartRunnerArgs()]
