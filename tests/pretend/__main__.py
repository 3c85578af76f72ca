"""Run a module on the pretend CUDA devices: python -m tests.pretend [--interpret] MODULE [its arguments]"""

import os
import runpy
import sys

CANNOT_SET_UP = 77  # the exit status; the reason is the last line of the output


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    import torch

    if torch.backends.cuda.is_built():
        print("the pretend CUDA device cannot be set up on this torch: it has CUDA kernels of its own")
        sys.exit(CANNOT_SET_UP)
    # Libraries that ask at import whether there is a GPU would go on to ask the driver.
    import transformers.models.llama.modeling_llama  # noqa: F401

    sys.modules["bitsandbytes"] = None  # which PEFT would import later

    from hf_paged.patches.model.foreign import UTILITIES
    from tests.pretend import cuda, kernels, machine, operators

    UTILITIES.append("tests.pretend")  # it stands for torch's own code
    operators.install()
    cuda.install()
    kernels.install()
    assert (torch.ones(2, device="cuda:1") + 1).tolist() == [2, 2]
    machine.installed = True
    return machine.machine


def main():
    machine = install()
    del sys.argv[0]
    if sys.argv[0] == "--interpret":
        machine.interprets = True
        del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
