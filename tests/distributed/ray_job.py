"""Runs the Ray Data recipe on a local Ray that talks to nothing but loopback, and kills one actor on the way."""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import hf_paged
from hf_paged.kernels.cpu.toolchain import cache
from tests.distributed.launching import recipe

# Ray reads these when it is imported, and its processes inherit them.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the node's address is loopback, not found via 8.8.8.8
    "RAY_enable_metrics_collection": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_worker_niceness": "0",  # or the actors starve on a busy machine
}


@contextlib.contextmanager
def local_ray():
    assert "ray" not in sys.modules
    os.environ.update(QUIET)
    import ray
    from ray._private import node, ray_constants

    assert not ray_constants.ENABLE_RAY_CLUSTER, "this Ray would look for its outward address"
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # a short path, as sockets lie under it
        # Even with the dashboard and usage statistics off, the API server asks the metadata services of three clouds,
        # unless it finds this file. Nothing here needs that server, so it is not started either.
        os.environ.update(HF_PAGED_CACHE=str(cache.directory()), HOME=home)
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.object(node.Node, "start_api_server"), mock.patch.object(node.Node, "start_monitor"):
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=4,
                num_gpus=0,
                resources={"TPU": 0},  # a TPU's type is asked of a metadata service
                object_store_memory=200 << 20,
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
            )
        try:
            yield
        finally:
            ray.shutdown()


def watched(generator_type, folder):
    class Watched(generator_type):
        """Logs each batch. The first actor to complete a second one is killed before it can hand it over."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.num_batches = 0
            (folder / f"actor.{os.getpid()}").touch()
            while len(list(folder.glob("actor.*"))) < 2:  # or the first to start might do all the work
                time.sleep(0.1)

        def __call__(self, batch):
            result = super().__call__(batch)
            self.num_batches += 1
            model = self._session.base
            entry = {"pid": os.getpid(), "model": id(model), "cached": hf_paged.stats(model).cached_tokens}
            with (folder / "batches.jsonl").open("a") as log:
                log.write(json.dumps(entry | {"rows": len(batch["prompt"])}) + "\n")
            if self.num_batches == 2:
                with contextlib.suppress(FileExistsError):
                    (folder / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            return result

    return Watched


if __name__ == "__main__":
    generator = hf_paged.TextGenerator("model", max_new_tokens=1)
    with local_ray(), mock.patch("hf_paged.TextGenerator", watched(hf_paged.TextGenerator, Path.cwd())):
        exec(recipe("Ray Data"), {})
        in_numpy = {"id": np.array([7]), "prompt": np.array(["one"], dtype=object)}  # Ray's default format
        assert list(generator(in_numpy)) == ["id", "prompt", "completion"]
