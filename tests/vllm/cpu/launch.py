"""`vllm serve` on a CPU, from the official wheel. vLLM's own Python runs this file."""

import sys

import faults  # noqa: F401
import interpreter  # noqa: F401
import no_torchvision  # noqa: F401
import stand_ins  # noqa: F401
from vllm import envs
from vllm.entrypoints.cli.main import main
from vllm.model_executor.models import registry

DEFAULTS = [
    *("--enforce-eager", "--max-num-seqs", "16", "--max-num-batched-tokens", "1024"),
    *("--compilation-config", '{"custom_ops": ["none"]}'),
    *("--kernel-config", '{"enable_jit_warmup": false}'),
]

# A forked engine has the stand-ins already, and need not import vLLM again.
envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
registry._run_in_subprocess = lambda inspect: inspect()  # there is no CUDA to keep untouched

if __name__ == "__main__":
    _, _, _, command, model, *flags = sys.argv  # after `-m vllm.entrypoints.cli.main`
    sys.argv = ["vllm", command, model, *DEFAULTS, *flags]
    main()
